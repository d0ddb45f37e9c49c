"""What this machine has and lacks, with the command for each thing that is missing."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import cv2

from ..benchmarks import machine
from ..engine.backends.selection import best_backend
from ..engine.backends.tensorrt.library import Library, library
from ..engine.cuda import driver
from ..errors import EXTRAS, DiffdetError, first_line, install_command, installed
from ..plugins import plugin

_TRIAL = """
import sys, diffdet
from diffdet.data.simulation import radar_scene
detector = diffdet.Detector(backend=sys.argv[1])
assert len(detector(radar_scene(128, 128)[0])), "it finds nothing in a simulated scene"
print(f"works, in {detector.precision} on {detector.device}")
"""


class Finding(NamedTuple):
    subject: str
    works: bool
    detail: str
    command: str | None = None


def _reinstall() -> str:
    """Builds the package again from where it came, if that was source."""
    url = json.loads(metadata.distribution("diffdet").read_text("direct_url.json") or "{}")
    source = url.get("url", ".whl")
    source = "PATH_TO_DIFFDET_SOURCE" if source.endswith(".whl") else f"git+{source}" if "vcs_info" in url else source
    return f"pip install --force-reinstall --no-deps --no-cache-dir {shlex.quote(source)}"


def _gpu(jetson: bool) -> Iterator[Finding]:
    if found := driver.first_gpu():
        memory = f"{found.memory / 2**30:.0f} GB{' shared with the CPU' * found.shares_memory}"
        yield Finding("driver", True, f"serves CUDA {found.cuda_version[0]}.{found.cuda_version[1]}")
        yield Finding("GPU", True, f"{found.name}, compute capability {found.capability / 10}, {memory}")
        obstacle = driver.why_no_kernels(found)
        yield Finding("kernels", not obstacle, obstacle or "compiled by NVRTC for this GPU, at their first use")
        return
    command = "sudo apt install nvidia-jetpack" if jetson else "sudo ubuntu-drivers install"
    yield Finding("driver", False, "no NVIDIA driver answers; with an NVIDIA GPU, on Ubuntu", command)
    yield Finding("GPU", False, "none is visible")


def _tensorrt(jetson: bool) -> Iterator[Finding]:
    trt = None
    try:
        trt = library()
        gpu = driver.first_gpu()
        obstacle = trt.obstacle(gpu) if gpu else None
        yield Finding("TensorRT", not obstacle, obstacle or trt.name)
    except DiffdetError as error:
        on_jetson = "sudo apt install nvidia-jetpack && python3 -m venv --system-site-packages " + shlex.quote(
            sys.prefix
        )
        detail = first_line(error).partition(";")[0]
        yield Finding("TensorRT", False, detail, on_jetson if jetson else install_command("tensorrt"))
    yield _plugin(trt, jetson)


def _plugin(trt: Library | None, jetson: bool) -> Finding:
    major, instead = plugin.tensorrt_major(), "so the same kernel runs between the engines"
    if trt and trt.rtx:
        return Finding("TensorRT plugin", False, f"TensorRT-RTX takes none, {instead}")
    if major and (not trt or trt.plugin_version):
        return Finding("TensorRT plugin", True, f"built for TensorRT {major}")
    if major:
        cause = f"built for TensorRT {major}"
    elif plugin.FAILURE_LOG.exists():
        lines = plugin.FAILURE_LOG.read_text().splitlines()
        first_error = next((line for line in lines if "error" in line.lower()), "see the log")
        cause = f"its build failed ({first_error.strip()}; the rest is in {plugin.FAILURE_LOG})"
    else:
        cause = "not built, as installing found no TensorRT headers"
    headers = "" if jetson else "TENSORRT_ROOT=PATH_TO_TENSORRT "
    return Finding("TensorRT plugin", False, f"{cause}, {instead}", headers + _reinstall())


def _extra(name: str, purpose: str) -> Finding:
    missing = [module for module in EXTRAS[name] if not installed(module)]
    detail = f"{purpose}; lacks {', '.join(missing)}" if missing else purpose
    return Finding(f"extra {name}", not missing, detail, install_command(name) if missing else None)


def _backend(name: str) -> Finding:
    """Runs the built-in model in a process of its own, since a broken driver or library can abort one."""
    trial = subprocess.run([sys.executable, "-c", _TRIAL, name], capture_output=True, text=True)
    lines = (trial.stderr if trial.returncode else trial.stdout).strip().splitlines() or [
        f"exit code {trial.returncode}"
    ]
    detail = lines[-1].removeprefix("diffdet.errors.DiffdetError: ") + "; the default" * (name == best_backend())
    return Finding(f"back end {name}", not trial.returncode, detail)


def examine() -> Iterator[Finding]:
    about = machine.describe()
    jetson = about["jetson"]
    yield Finding("diffdet", True, f"{about['versions']['diffdet']}, Python {about['python']}, {about['system']}")
    if jetson:
        yield Finding("Jetson", True, f"{jetson['release']}; {jetson['power_mode']}")
    yield from _gpu(bool(jetson))
    yield from _tensorrt(bool(jetson))
    gstreamer = cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)
    detail = f"{cv2.__version__}, {'with' if gstreamer else 'without'} GStreamer"
    if jetson and not gstreamer:
        yield Finding(
            "OpenCV", False, f"{detail}: pip's hides JetPack's", "pip uninstall opencv-python-headless opencv-python"
        )
    else:
        yield Finding("OpenCV", True, detail)
    purposes = {
        "jetson" if jetson else "tensorrt": "running engines",
        "torch": "the torch back end",
        "export": "diffdet export",
        "train": "diffdet train",
        "geo": "GeoTIFF and GeoJSON",
        "dask": "detect --workers and --scheduler",
        "track": "detect --track",
        "supervision": "Detections.to_supervision",
    }
    yield from (_extra(name, purpose) for name, purpose in purposes.items())
    yield from map(_backend, ("onnxruntime", "torch", "tensorrt"))
    if installed("openvino"):
        yield _backend("openvino")
