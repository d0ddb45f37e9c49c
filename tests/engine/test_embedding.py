"""The detector inside other programs."""

import gc
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from diffdet import Detector
from diffdet.data.simulation import radar_scene

SCENES = [radar_scene(128, 128 * (1 + seed % 2), seed)[0] for seed in range(16)]


def test_eight_threads_give_the_serial_results():
    with Detector() as detector:

        def detect(seed):
            return detector(SCENES[seed], seed=seed, steps=1 + seed % 3, boxes=40, score=0).boxes

        with ThreadPoolExecutor(8) as pool:
            for seed, boxes in enumerate(pool.map(detect, range(16))):
                np.testing.assert_array_equal(boxes, detect(seed))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_200_cycles_of_opening_and_closing_leak_nothing():
    def cycle(count):
        closed = []  # so that only `close` can have freed anything
        for _ in range(count):
            with Detector(backend="onnxruntime") as detector:
                detector([SCENES[0][:32, :32]], boxes=4, steps=1)
            closed.append(detector)
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
        return resident, threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))

    gc.collect()
    before, after = cycle(10), cycle(200)
    assert after[0] < before[0] + 60 and after[1] <= before[1] and after[2] <= before[2]


def test_import_has_no_side_effects(tmp_path):
    code = """
import logging, os, sys, threading
before, loaded = dict(os.environ), set(sys.modules)
import diffdet
assert dict(os.environ) == before and not {"numpy", "cv2"} & sys.modules.keys()
diffdet.Detector
assert threading.active_count() == 1 and not logging.root.handlers and not logging.getLogger("diffdet").handlers
assert not {"torch", "pycuda", "cuda", "tensorrt", "matplotlib"} & (sys.modules.keys() - loaded)
assert sys.modules["diffdet.engine.cuda.driver"].first_gpu.cache_info().misses == 0
"""
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"") and not list(tmp_path.iterdir())


def test_a_fresh_process_loads_a_moved_bundle_with_no_environment(calibrated_copy, tmp_path):
    moved = shutil.move(calibrated_copy, tmp_path / "elsewhere")
    code = "import diffdet, numpy, sys; diffdet.Detector(sys.argv[1], 'onnxruntime', 'int8')(numpy.ones((9, 9)))"
    assert subprocess.run([sys.executable, "-c", code, moved], env={}, cwd=tmp_path).returncode == 0


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="no option 'step'"):
        Detector()(SCENES[0], step=2)


FORK = """
import os, signal, sys, threading
from diffdet import Detector
from diffdet.data.simulation import radar_scene

detector, scene, stop = Detector(backend="onnxruntime"), radar_scene(128, 256)[0], threading.Event()
wanted = len(detector(scene))

def keep_detecting():
    while not stop.is_set():
        detector(scene)

thread = threading.Thread(target=keep_detecting)
thread.start()
statuses = []
for _ in range(3):
    child = os.fork()
    if not child:
        signal.alarm(30)
        found = len(detector(scene))
        detector.close()
        sys.exit(found != wanted)
    statuses.append(os.waitpid(child, 0)[1])
stop.set()
assert wanted and statuses == [0, 0, 0], statuses
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_detection_does_not_hang():
    run = subprocess.run([sys.executable, "-c", FORK], env={**os.environ, "OMP_NUM_THREADS": "3"}, capture_output=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("module", ["engine.backends.onnxruntime", "calibration.procedure", "export.bundling"])
def test_onnxruntime_is_never_imported_with_its_telemetry_on(module):
    code = f"""
import os, sys

class Watcher:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            sys.exit(0 if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else "it is on")

sys.meta_path.insert(0, Watcher())
import diffdet.{module}
sys.exit("it was not imported")
"""
    if module.startswith("export"):
        pytest.importorskip("torch")
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
