"""The OpenVINO back end. `verify`'s tests hold each of its precisions to the limits of that precision."""

import os
import subprocess
import sys

import pytest
from diffdet import Detector, DiffdetError
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends import openvino, selection
from diffdet.engine.checks import probe
from diffdet.engine.checks.tensors import Tolerance
from diffdet.errors import installed
from diffdet.geometry import iou
from support import assert_same

needs_openvino = pytest.mark.skipif(not installed("openvino"), reason="the extra openvino is not installed")
QUICK = {"steps": 2, "boxes": 40}


@needs_openvino
def test_it_never_imports_the_telemetry_package(tmp_path):
    double = tmp_path / "openvino_telemetry"  # a test double, which hides the real one and sends nothing
    double.mkdir()
    (double / "__init__.py").write_text("print('telemetry was imported')\nraise ImportError")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}

    def output_of(program):
        return subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True).stdout

    assert b"telemetry was imported" in output_of("import openvino")
    ours = "import diffdet, numpy; diffdet.Detector(backend='openvino')(numpy.eye(64, dtype='uint8') * 200)"
    assert not output_of(f"{ours}; import openvino; openvino.convert_model")


@needs_openvino
def test_it_finds_what_onnx_runtime_finds_as_shapes_come_and_go(monkeypatch):
    monkeypatch.setattr(openvino, "_MOST_KEPT", 1)
    images = [radar_scene(128, width, seed)[0] for seed, width in enumerate((128, 160, 128))]
    with Detector(backend="openvino") as fast, Detector(backend="onnxruntime") as plain:
        assert (fast.backend, fast.precision) == ("openvino", "fp32")
        found = [fast(image, **QUICK) for image in images]
        assert sum(map(len, found))
        for detections, image in zip(found, images, strict=True):
            assert_same(detections, plain(image, **QUICK), score=1e-3)


@needs_openvino
def test_it_is_refused_if_it_fails_the_probe(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(probe.TOLERANCES, "fp32", Tolerance(0, 0, 0, 0))
    with pytest.raises(DiffdetError, match="OpenVINO disagrees with FP32"):
        Detector(backend="openvino")


@pytest.mark.parametrize("backend", ["onnxruntime", "torch", "tensorrt", "simulator"])
def test_no_other_back_end_takes_bf16(backend):
    with pytest.raises(DiffdetError, match="has no bf16; use the back end openvino"):
        Detector(backend=backend, precision="bf16")


@needs_openvino
def test_a_cpu_without_bf16_refuses_it(monkeypatch):
    monkeypatch.setattr(openvino, "has_bf16", lambda: False)  # a test double of the CPU
    assert "bf16" not in selection.runnable()["openvino"]
    with pytest.raises(DiffdetError, match="this CPU has no bf16"):
        Detector(backend="openvino", precision="bf16")


@needs_openvino
def test_bf16_keeps_the_coordinates_in_fp32(monkeypatch):
    monkeypatch.setattr("diffdet.engine.graphs.openvino._MIN_BF16_CHANNELS", 0)  # so this head is cast too
    if not openvino.has_bf16():
        pytest.skip("this CPU has no BF16")
    image = radar_scene(128, 640)[0]
    with Detector(backend="openvino", precision="bf16") as bf16, Detector(backend="onnxruntime") as plain:
        found, expected = bf16(image, **QUICK), plain(image, **QUICK)
    assert bf16.precision == "bf16" and found.boxes[:, 0].max() > 256  # where BF16 has steps of 2 pixels
    assert iou(expected.boxes, found.boxes).max(1).mean() > 0.9
    assert (found.boxes[:, :2] % 0.25 != 0).all()


def test_it_is_never_the_default_and_its_absence_names_the_extra(monkeypatch):
    assert selection.best_backend() != "openvino"
    monkeypatch.setattr(selection, "installed", lambda module: False)
    with pytest.raises(DiffdetError, match=r"diffdet\[openvino\]"):
        Detector(backend="openvino")
