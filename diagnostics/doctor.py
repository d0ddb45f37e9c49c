"""Finds what this machine has and lacks, with the command that installs each thing that is missing."""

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
from ..errors import DiffdetError, first_line, install_command, installed, missing_modules
from ..plugins import plugin

_TEST_PROGRAM = """
import sys, diffdet
from diffdet.data.simulation import radar_scene
detector = diffdet.Detector(backend=sys.argv[1])
assert len(detector(radar_scene(128, 128)[0])), "it finds nothing in a simulated scene"
print(f"works, in {detector.precision} on {detector.device}")
"""


class Finding(NamedTuple):
    """One line of the doctor's report. `command` is what would mend a subject that does not work."""

    subject: str
    works: bool
    detail: str
    command: str | None = None


def _reinstall_command() -> str:
    """Return the command that builds diffdet again from its source, with a placeholder if it came as a wheel."""
    origin = json.loads(metadata.distribution("diffdet").read_text("direct_url.json") or "{}")
    source = origin.get("url")
    if source is None or source.endswith(".whl"):
        source = "PATH_TO_DIFFDET_SOURCE"
    elif "vcs_info" in origin:
        source = f"git+{source}"
    return f"pip install --force-reinstall --no-deps --no-cache-dir {shlex.quote(source)}"


def _gpu(jetson: bool) -> Iterator[Finding]:
    """Yield the findings on the driver, the GPU and our kernels."""
    gpu = driver.first_gpu()
    if not gpu:
        command = "sudo apt install nvidia-jetpack" if jetson else "sudo ubuntu-drivers install"
        yield Finding("driver", False, "no NVIDIA driver was found; if this is Ubuntu with an NVIDIA GPU,", command)
        yield Finding("GPU", False, "none is visible")
        return
    memory = f"{gpu.memory / 2**30:.0f} GB"
    if gpu.shares_memory:
        memory += " shared with the CPU"
    yield Finding("driver", True, f"supports CUDA {gpu.cuda_version[0]}.{gpu.cuda_version[1]}")
    yield Finding("GPU", True, f"{gpu.name}, compute capability {gpu.capability / 10}, {memory}")
    reason = driver.why_no_kernels(gpu)
    yield Finding("kernels", not reason, reason or "compiled by NVRTC for this GPU, at their first use")


def _tensorrt(jetson: bool) -> Iterator[Finding]:
    """Yield the findings on TensorRT and on our plugin for it."""
    trt = None
    try:
        trt = library()
        gpu = driver.first_gpu()
        reason = trt.unavailable_reason(gpu) if gpu else None
        yield Finding("TensorRT", not reason, reason or trt.name)
    except DiffdetError as error:
        if jetson:
            share_system_packages = f"python3 -m venv --system-site-packages {shlex.quote(sys.prefix)}"
            command = f"sudo apt install nvidia-jetpack && {share_system_packages}"
        else:
            command = install_command("tensorrt")
        cause = first_line(error).partition(";")[0]  # without the error's remedy, which `command` replaces
        yield Finding("TensorRT", False, cause, command)
    yield _plugin(trt, jetson)


def _plugin(trt: Library | None, jetson: bool) -> Finding:
    major = plugin.tensorrt_major()
    instead = "so the same kernel runs between the engines"
    if trt and trt.rtx:
        return Finding("TensorRT plugin", False, f"TensorRT-RTX has no plugins, {instead}")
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
    return Finding("TensorRT plugin", False, f"{cause}, {instead}", headers + _reinstall_command())


def _extra(name: str, purpose: str) -> Finding:
    missing = missing_modules(name)
    detail = f"{purpose}; lacks {', '.join(missing)}" if missing else purpose
    return Finding(f"extra {name}", not missing, detail, install_command(name) if missing else None)


def _backend(name: str) -> Finding:
    """Run the built-in model on a back end, in a separate process, since a broken driver or library can abort it."""
    process = subprocess.run([sys.executable, "-c", _TEST_PROGRAM, name], capture_output=True, text=True)
    works = process.returncode == 0
    lines = (process.stdout if works else process.stderr).strip().splitlines()
    detail = lines[-1] if lines else f"exit code {process.returncode}"
    detail = detail.removeprefix("diffdet.errors.DiffdetError: ")
    if name == best_backend():
        detail += "; the default"
    return Finding(f"back end {name}", works, detail)


def _opencv(jetson: bool) -> Finding:
    """Check OpenCV. A Jetson's cameras need GStreamer, which JetPack's build has and pip's lacks."""
    gstreamer = cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)
    detail = f"{cv2.__version__}, {'with' if gstreamer else 'without'} GStreamer"
    if jetson and not gstreamer:
        command = "pip uninstall opencv-python-headless opencv-python"
        return Finding("OpenCV", False, f"{detail}: pip's OpenCV hides JetPack's", command)
    return Finding("OpenCV", True, detail)


def examine() -> Iterator[Finding]:
    """Yield each finding as soon as it is known. The back ends come last, since trying them takes seconds."""
    about = machine.describe()
    jetson = about["jetson"]
    yield Finding("diffdet", True, f"{about['versions']['diffdet']}, Python {about['python']}, {about['system']}")
    if jetson:
        yield Finding("Jetson", True, f"{jetson['release']}; {jetson['power_mode']}")
    yield from _gpu(bool(jetson))
    yield from _tensorrt(bool(jetson))
    yield _opencv(bool(jetson))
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
    for name, purpose in purposes.items():
        yield _extra(name, purpose)
    for name in ("onnxruntime", "torch", "tensorrt"):
        yield _backend(name)
    if installed("openvino"):
        yield _backend("openvino")
