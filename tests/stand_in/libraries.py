"""Builds and loads the two C++ test doubles: the kernels under the simulator, and the stand-in for the driver."""

import ctypes
import functools
import hashlib
import platform
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock
from stand_in.install_pycuda import cuda_headers
from support import needs

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def _build(name, source, *options):
    """Test processes share one build, which is kept until a source changes."""
    needs(shutil.which("g++"), "g++")
    sources = sorted([*ROOT.glob("plugins/*.cu"), *ROOT.glob("plugins/*.*h"), *HERE.glob("*.h"), *HERE.glob("*.cpp")])
    key = hashlib.sha256(b"".join(path.read_bytes() for path in sources) + platform.node().encode()).hexdigest()[:16]
    library = ROOT / "build" / "stand-in" / key / name
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{name}"]
            subprocess.run(["g++", *flags, HERE / source, *options, "-o", library], check=True)
    return library


@functools.cache
def simulator():
    # A fortified _longjmp refuses to change stacks.
    options = [
        f"-I{ROOT / 'plugins'}",
        "-U_FORTIFY_SOURCE",
        "-fno-strict-aliasing",
        "-ffp-contract=off",
        "-march=native",
    ]
    library = ctypes.CDLL(str(_build("libsimulator.so", "kernels.cpp", *options)), ctypes.RTLD_GLOBAL)
    library.simulated_argument_bytes.restype = ctypes.c_size_t
    return library


def simulate(kernel):
    """Run a kernel's launches on host memory."""
    for name, grid, block in kernel.launches():
        assert simulator().simulated_argument_bytes(name.encode()) == ctypes.sizeof(kernel)
        grid, block = ((ctypes.c_uint * 3)(*sides) for sides in (grid, block))
        simulator().simulate(name.encode(), grid, block, ctypes.byref(kernel))


@functools.cache
def driver():
    """From now on, whatever in this process asks for libcuda.so.1 gets the stand-in."""
    simulator()
    library = ctypes.CDLL(str(_build("libcuda.so.1", "driver.cpp", f"-I{cuda_headers()}")), ctypes.RTLD_GLOBAL)
    library.stand_in_take_calls.restype = ctypes.c_char_p
    library.stand_in_live_objects.restype = ctypes.c_size_t
    library.stand_in_holds.argtypes = ctypes.c_size_t, ctypes.c_size_t
    return library
