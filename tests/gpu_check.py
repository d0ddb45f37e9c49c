"""`make gpu-check`: time the headline jobs and run every GPU test, each part in a separate process.

It needs no network, data, compiler or installation: it runs the package from this tree, and NVRTC compiles the
kernels. The arguments name the parts to run. Without any, all of them run.
"""

import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / "build" / "gpu-check"
OUT = Path(os.environ.get("OUT", HOME))
TOTAL_SECONDS = 570

PYTEST = [sys.executable, "-m", "pytest", "-q", "-s", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu"]
BENCH = [sys.executable, "-m", "diffdet", "bench", "--seconds", "1"]
TORCH, TENSORRT = [*BENCH, "--backend", "torch"], [*BENCH, "--backend", "tensorrt"]
SANITIZER = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "kns=diffdet"]
KERNELS, BACKENDS = "tests/plugins/test_kernels.py", "tests/gpu/test_backends.py"
HAS_TENSORRT = bool(find_spec("tensorrt") or find_spec("tensorrt_rtx"))
CAN_EXPORT = HAS_TENSORRT and bool(find_spec("onnxsim"))


class Group(NamedTuple):
    """Parts that run side by side, for at most `seconds`. A command is None if a library for it is missing."""

    seconds: int
    parts: dict[str, list[str] | None]


# Timings have the GPU to themselves. torch.compile takes minutes, so the peers come after all else.
GROUPS = [
    Group(70, {"reference": [*TORCH, "--job", "reference", "--batch", "1,8", "--kernels"]}),
    Group(60, {"diffusiondet": [*TORCH, "--job", "diffusiondet", "--steps", "4"]}),
    Group(40, {"builtin": [*TORCH, "--batch", "1,8"]}),
    Group(120, {"builtin-tensorrt": TENSORRT if HAS_TENSORRT else None}),
    Group(
        150,
        {
            "kernels": [*PYTEST, KERNELS, "tests/gpu/test_fused.py"],
            "torch": [*PYTEST, BACKENDS, "-k", "not tensorrt"],
            "tensorrt": [*PYTEST, BACKENDS, "-k", "tensorrt"] if HAS_TENSORRT else None,
            "memcheck": [*SANITIZER, "--tool=memcheck", *PYTEST, KERNELS],
            "racecheck": [*SANITIZER, "--tool=racecheck", *PYTEST, KERNELS],
        },
    ),
    Group(60, {"memory": [*PYTEST, "tests/gpu/test_memory.py"]}),
    Group(300, {"reference-peers": [*TORCH, "--job", "reference", "--peers"]}),
    Group(300, {"diffusiondet-peers": [*TORCH, "--job", "diffusiondet", "--steps", "4", "--peers"]}),
    Group(400, {"reference-tensorrt": [*TENSORRT, "--job", "reference"] if CAN_EXPORT else None}),
    Group(400, {"reference-int8": [*TENSORRT, "--job", "reference", "--precision", "int8"] if CAN_EXPORT else None}),
]


def link_package(site):
    """Make this tree importable as `diffdet` from the folder `site`, as setup.py maps it."""
    shutil.rmtree(site, ignore_errors=True)
    (site / "diffdet").mkdir(parents=True)
    folders = [path.parent for path in ROOT.glob("*/__init__.py") if path.parent.name != "api"]
    for path in [*folders, *ROOT.glob("api/*")]:
        (site / "diffdet" / path.name).symlink_to(path)


def start(name, command):
    """Start a part, with its output in a log file. Return its process, or None if it cannot run here."""
    if not command or not shutil.which(command[0]):
        return None
    path = os.pathsep.join(filter(None, [str(HOME / "site"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    if command[0] == SANITIZER[0]:  # without PyTorch's caching allocator, it sees each tensor's own bounds
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with (HOME / f"{name}.log").open("w") as log:
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)


def finish(process, deadline):
    """Wait for a part until `deadline`, and return its verdict."""
    if process is None:
        return "skipped: a tool that it needs is not installed"
    try:
        return "FAILED" if process.wait(max(0, deadline - time.monotonic())) else "passed"
    except subprocess.TimeoutExpired:
        process.kill()
        return "FAILED: out of time; run it alone, with PARTS"


def main(wanted):
    """Run the `wanted` parts, or all of them. Return what `sys.exit` takes: a message, or whether any failed."""
    if not shutil.which("nvidia-smi") and not Path("/etc/nv_tegra_release").exists():
        return "gpu-check needs an NVIDIA GPU, and none was found"
    names = [name for group in GROUPS for name in group.parts]
    unknown = set(wanted) - set(names)
    if unknown:
        return f"there is no part {min(unknown)}; choose from {', '.join(names)}"
    link_package(HOME / "site")
    verdicts, logs, end = [], [], time.monotonic() + TOTAL_SECONDS
    for group in GROUPS:
        began = time.monotonic()
        deadline = end if wanted else min(end, began + group.seconds)
        processes = {name: start(name, command) for name, command in group.parts.items() if name in (wanted or names)}
        for name, process in processes.items():
            verdicts.append(f"{name:<22}{finish(process, deadline):<8} {time.monotonic() - began:4.0f} s")
            log = (HOME / f"{name}.log").read_text() if process else ""
            logs.append(f"==== {verdicts[-1]}\n{log}")
            print(f"==== {verdicts[-1]}", *log.splitlines()[-40:], sep="\n", flush=True)
            (OUT / "gpu-check.txt").write_text("\n".join(logs))
    print("", *verdicts, f"The whole log is {OUT / 'gpu-check.txt'}", sep="\n")
    return any("FAILED" in verdict for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
