"""Describes the hardware and software on which a measurement was taken."""

import os
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from ..engine.cuda import driver
from ..errors import installed

_PACKAGES = ("diffdet", "numpy", "onnxruntime", "openvino", "tensorrt", "tensorrt_rtx", "torch", "torchvision")


def _output(*command: str) -> str | None:
    """Return what a command prints, as one line, or None if the program is not installed."""
    if not shutil.which(command[0]):
        return None
    return " ".join(subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.split())


def jetson(root: Path = Path("/")) -> dict[str, object] | None:
    """Return a Jetson's release, power mode and clocks, or None on any other machine."""
    release = root / "etc/nv_tegra_release"
    if not release.exists():
        return None
    clocks = {}
    for path in sorted(root.glob("sys/class/devfreq/*/cur_freq")):
        clocks[path.parent.name] = int(path.read_text()) / 1e6  # from Hz
    for path in sorted(root.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq")):
        clocks[f"cpu {path.parent.name}"] = int(path.read_text()) / 1e3  # from kHz
    return {
        "release": release.read_text().partition("\n")[0],
        "power_mode": _output("nvpmodel", "-q"),
        "clocks_mhz": clocks,
    }


def usable_cores() -> int:
    """Return the number of cores that this process may run on, which `taskset` or a container may limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe() -> dict[str, Any]:
    """Return the entry `machine` of the JSON that `bench`, `report` and `doctor` write."""
    info = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = {package.name.replace("-", "_"): package.version for package in metadata.distributions() if package.name}
    gpu = driver.first_gpu()
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": os.cpu_count(),
        "threads": os.environ.get("OMP_NUM_THREADS"),
        "gpu": driver.gpu_name(),
        "driver": _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "jetson": jetson(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "versions": {name: versions.get(name) for name in _PACKAGES if installed(name)},
        "native_kernels": bool(gpu and not driver.why_no_kernels(gpu)),
    }
