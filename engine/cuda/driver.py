"""Queries the CUDA driver through ctypes, without creating a context or importing anything heavy."""

import ctypes
import functools
import os
from typing import NamedTuple

from ...errors import DiffdetError, install_command

_INTEGRATED, _UNIFIED_ADDRESSING, _MAJOR, _MINOR = 18, 41, 75, 76  # CUdevice_attribute
_DEVICE_ORDINAL = 9  # CUpointer_attribute


class Gpu(NamedTuple):
    name: str
    capability: int  # the compute capability: 87 for 8.7
    memory: int  # bytes
    shares_memory: bool  # integrated, as on a Jetson, and able to read pinned host memory at its host address
    cuda_version: tuple[int, int]  # the newest that the driver supports
    device_count: int  # the number of GPUs that the process sees, this one included


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    status = getattr(_driver(), function)(*arguments)
    if status != 0:
        raise RuntimeError(f"{function} failed with status {status}")


def _query(function: str, *arguments: object, result_type: type[ctypes.c_int | ctypes.c_size_t] = ctypes.c_int) -> int:
    """Call a driver function that writes an integer through its first argument, and return that integer."""
    result = result_type()
    _call(function, ctypes.byref(result), *arguments)
    return result.value


@functools.cache
def first_gpu() -> Gpu | None:
    """Describe the first visible GPU, on which diffdet runs. Return None if there is no driver or no GPU."""
    try:
        _call("cuInit", 0)
        device = _query("cuDeviceGet", 0)
    except (OSError, RuntimeError):
        return None

    def attribute(key: int) -> int:
        return _query("cuDeviceGetAttribute", key, device)

    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    version = _query("cuDriverGetVersion")  # 12060 for 12.6
    return Gpu(
        name=name.value.decode(),
        capability=10 * attribute(_MAJOR) + attribute(_MINOR),
        memory=_query("cuDeviceTotalMem_v2", device, result_type=ctypes.c_size_t),
        shares_memory=bool(attribute(_INTEGRATED) and attribute(_UNIFIED_ADDRESSING)),
        cuda_version=(version // 1000, version % 1000 // 10),
        device_count=_query("cuDeviceGetCount"),
    )


def gpu_name() -> str | None:
    """Return the GPU's name, or None if there is no GPU."""
    gpu = first_gpu()
    return gpu.name if gpu else None


def shares_memory() -> bool:
    """Return whether there is a GPU that shares the host's memory, as a Jetson's does."""
    gpu = first_gpu()
    return gpu is not None and gpu.shares_memory


def why_no_kernels(gpu: Gpu) -> str | None:
    """Return why diffdet's kernels cannot be compiled for this GPU, with the remedy, or None if they can."""
    cuda_major = gpu.cuda_version[0]
    if cuda_major < 12:
        return f"the driver supports only CUDA {cuda_major}, and diffdet needs 12; update it to 525 or later"
    try:
        from ...plugins import nvrtc
    except ImportError:
        extra = "cuda12" if cuda_major == 12 else "cuda13"
        return f"cuda-bindings is not installed; run: {install_command(extra)}"
    return nvrtc.unavailable_reason(gpu.capability, cuda_major)


def memory_in_use() -> int:
    """Return the bytes that all processes together use on the GPU. A context must be current."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


def wait_for_image(address: int, stream: int) -> None:
    """Wait for the stream on which another library writes an image, which must be on the current context's GPU."""
    if _query("cuPointerGetAttribute", _DEVICE_ORDINAL, ctypes.c_uint64(address)) != _query("cuCtxGetDevice"):
        raise DiffdetError("the image is on another GPU than the detector; choose one with CUDA_VISIBLE_DEVICES")
    _call("cuStreamSynchronize", ctypes.c_void_p(stream))
