"""`make gpu-check`: build the kernels, run every GPU test and time everything, each part by itself.

It needs no network and no data, and installs nothing: the package is built into build/gpu-check and
run from there. Name parts to run only those; the build always runs.
"""

import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
SITE = ROOT / "build" / "gpu-check" / "site"
OUT = Path(os.environ.get("OUT", SITE.parent))
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu"]
BENCH = [sys.executable, "-m", "diffdet", "bench", "--seconds", "1"]
INSTALL = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
KERNEL_TESTS = ["tests/plugins/test_kernels.py"]
SANITIZER = ["compute-sanitizer", "--error-exitcode=1", "--kernel-name", "kns=diffdet"]
HAS_TENSORRT = find_spec("pycuda") and (find_spec("tensorrt") or find_spec("tensorrt_rtx"))

# Each group's parts run side by side. Timings have the GPU to themselves.
GROUPS = [
    {"build": [*INSTALL, "--target", SITE, ROOT]},
    {
        "kernels": [*PYTEST, "tests/plugins/test_kernels.py", "tests/gpu/test_fused.py"],
        "torch": [*PYTEST, "-s", "tests/gpu/test_backends.py", "-k", "not tensorrt"],
        "tensorrt": HAS_TENSORRT and [*PYTEST, "-s", "tests/gpu/test_backends.py", "-k", "tensorrt"],
        "memcheck": [*SANITIZER, "--tool=memcheck", *PYTEST, *KERNEL_TESTS],
        "racecheck": [*SANITIZER, "--tool=racecheck", *PYTEST, *KERNEL_TESTS],
        # These fill torch.compile's cache, so that the timed runs below are short.
        "compile-reference": [*BENCH, "--backend", "torch", "--job", "reference", "--peers"],
        "compile-diffusiondet": [*BENCH, "--backend", "torch", "--job", "diffusiondet", "--steps", "4", "--peers"],
    },
    {"builtin": [*BENCH, "--backend", "torch", "--batch", "1,8", "--kernels"]},
    {"reference": [*BENCH, "--backend", "torch", "--job", "reference", "--batch", "1,8", "--peers"]},
    {"diffusiondet-1": [*BENCH, "--backend", "torch", "--job", "diffusiondet", "--peers"]},
    {"diffusiondet-4": [*BENCH, "--backend", "torch", "--job", "diffusiondet", "--steps", "4", "--peers"]},
    {"builtin-tensorrt": HAS_TENSORRT and [*BENCH, "--backend", "tensorrt"]},
    {
        "reference-tensorrt": HAS_TENSORRT
        and find_spec("onnxsim")
        and [*BENCH, "--backend", "tensorrt", "--job", "reference"]
    },
    {
        "reference-int8": HAS_TENSORRT
        and find_spec("onnxsim")
        and [*BENCH, "--backend", "tensorrt", "--job", "reference", "--precision", "int8"]
    },
]
DEADLINE = time.monotonic() + 570


def start(name, command):
    if not command or not shutil.which(str(command[0])):
        return None
    path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    # Without PyTorch's caching allocator, the sanitizer sees each tensor's own bounds.
    extra = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if command[0] == SANITIZER[0] else {}
    environment = {"CUDAARCHS": "native", **os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **extra}
    with (SITE.parent / f"{name}.log").open("w") as log:
        return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)


def finish(process):
    if process is None:
        return "skipped: a tool that it needs is not installed"
    try:
        return "FAILED" if process.wait(max(0, DEADLINE - time.monotonic())) else "passed"
    except subprocess.TimeoutExpired:
        process.kill()
        return "FAILED: out of time"


def main(wanted):
    if not shutil.which("nvidia-smi") and not Path("/etc/nv_tegra_release").exists():
        return "gpu-check needs an NVIDIA GPU, and none was found"
    shutil.rmtree(SITE, ignore_errors=True)
    SITE.mkdir(parents=True)
    verdicts, logs = [], []
    for group in GROUPS:
        began = time.monotonic()
        processes = {name: start(name, c) for name, c in group.items() if name in (wanted or [name]) or name == "build"}
        for name, process in processes.items():
            verdicts.append(f"{name:<22}{finish(process):<8} {time.monotonic() - began:4.0f} s")
            log = (SITE.parent / f"{name}.log").read_text() if process else ""
            logs.append(f"==== {verdicts[-1]}\n{log}")
            shown = 0 if name.startswith("compile") and "passed" in verdicts[-1] else 40
            print(f"==== {verdicts[-1]}", *log.splitlines()[::-1][:shown][::-1], sep="\n", flush=True)
            (OUT / "gpu-check.txt").write_text("\n".join(logs))
    print("", *verdicts, f"The whole log is {OUT / 'gpu-check.txt'}", sep="\n")
    return any("FAILED" in verdict for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
