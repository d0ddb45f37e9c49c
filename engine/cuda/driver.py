"""Asks the CUDA driver about the GPU, without creating a context or importing anything heavy."""

import ctypes
import functools
import os
from typing import Any, NamedTuple

from ...errors import DiffdetError, install_command

_INTEGRATED, _UNIFIED_ADDRESSING, _MAJOR, _MINOR = 18, 41, 75, 76  # CUdevice_attribute
_DEVICE_ORDINAL = 9  # CUpointer_attribute


class Gpu(NamedTuple):
    name: str
    capability: int  # 87 for 8.7
    memory: int  # bytes
    shares_memory: bool  # integrated, as on a Jetson, and able to read pinned host memory at its own address
    cuda_version: tuple[int, int]  # the newest that the driver serves
    visible: int  # GPUs, this one included


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with status {status}")


def _ask(function: str, *arguments: object, kind: Any = ctypes.c_int) -> int:
    _call(function, ctypes.byref(answer := kind()), *arguments)
    return answer.value


@functools.cache
def first_gpu() -> Gpu | None:
    try:
        _call("cuInit", 0)
        device = _ask("cuDeviceGet", 0)
    except (OSError, RuntimeError):
        return None
    _call("cuDeviceGetName", name := ctypes.create_string_buffer(256), len(name), device)
    integrated, unified, major, minor = (
        _ask("cuDeviceGetAttribute", key, device) for key in (_INTEGRATED, _UNIFIED_ADDRESSING, _MAJOR, _MINOR)
    )
    memory, version = _ask("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t), _ask("cuDriverGetVersion")
    return Gpu(
        name=name.value.decode(),
        capability=10 * major + minor,
        memory=memory,
        shares_memory=bool(integrated and unified),
        cuda_version=(version // 1000, version % 1000 // 10),
        visible=_ask("cuDeviceGetCount"),
    )


def gpu_name() -> str | None:
    return (found := first_gpu()) and found.name


def shares_memory() -> bool:
    return bool((found := first_gpu()) and found.shares_memory)


def why_no_kernels(gpu: Gpu) -> str | None:
    """Why our kernels cannot be compiled for this GPU, with the remedy; None if they can."""
    if gpu.cuda_version < (12, 0):
        return f"the driver serves only CUDA {gpu.cuda_version[0]}, and diffdet needs 12; update it to 525 or later"
    try:
        from ...plugins import nvrtc
    except ImportError:
        return f"cuda-bindings is not installed; run: {install_command(f'cuda{min(gpu.cuda_version[0], 13)}')}"
    return nvrtc.obstacle(gpu.capability, gpu.cuda_version[0])


def memory_in_use() -> int:
    """Bytes in use on the GPU, by every process. A context must be current."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return total.value - free.value


def await_image(address: int, stream: int) -> None:
    """Wait for another library's work on an image, which must lie on the current context's GPU."""
    if _ask("cuPointerGetAttribute", _DEVICE_ORDINAL, ctypes.c_uint64(address)) != _ask("cuCtxGetDevice"):
        raise DiffdetError("the image is on another GPU than the detector; choose one with CUDA_VISIBLE_DEVICES")
    _call("cuStreamSynchronize", ctypes.c_void_p(stream))
