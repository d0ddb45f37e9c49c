"""Asks the CUDA driver about the GPU, without creating a context or importing anything heavy."""

import ctypes
import functools
import os


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


@functools.cache
def gpu_name() -> str | None:
    """The name of the first visible GPU, or None."""
    try:
        driver = _driver()
    except OSError:
        return None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, 256, device):
        return None
    return name.value.decode()


def memory_in_use() -> int:
    """Bytes in use on the GPU, by every process. A context must be current."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if status := _driver().cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
        raise RuntimeError(f"cuMemGetInfo failed with status {status}")
    return total.value - free.value
