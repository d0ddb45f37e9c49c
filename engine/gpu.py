"""Asks the CUDA driver about the GPU, without creating a context or importing anything heavy."""

import ctypes
import functools
import os


@functools.cache
def gpu_name() -> str | None:
    """The name of the first visible GPU, or None."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, 256, device):
        return None
    return name.value.decode()
