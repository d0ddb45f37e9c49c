"""Loads the compiled kernels into the current CUDA context, and launches them, through cuda-bindings."""

import ctypes
import functools
from typing import Any

from cuda.bindings import driver

from . import nvrtc
from .kernels import Kernel


class CudaError(RuntimeError):
    """A call to the driver failed."""

    def __init__(self, function: str, status: driver.CUresult) -> None:
        super().__init__(f"{function} failed: {status.name}")
        self.out_of_memory = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY


def call(function: str, *arguments: object) -> Any:
    """Call the driver, and return the call's result if it has one."""
    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(function, status)
    return results[0] if results else None


@functools.cache
def _module(ordinal: int, source: str) -> driver.CUmodule:
    call("cuDevicePrimaryCtxRetain", ordinal)  # never released, since that could unload the module
    attribute = driver.CUdevice_attribute
    major = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal)
    minor = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal)
    return call("cuModuleLoadData", nvrtc.compiled(source, 10 * major + minor))


@functools.cache
def _function(ordinal: int, source: str, name: str) -> driver.CUfunction:
    return call("cuModuleGetFunction", _module(ordinal, source), name.encode())


def launch(kernel: Kernel, stream: int) -> None:
    """Enqueue a kernel on a stream of the current primary context.

    The first launch from each source file compiles and loads it, so it must not be made during a capture.
    """
    ordinal = int(call("cuCtxGetDevice"))
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(kernel))
    for name, grid, block in kernel.launches():
        function = _function(ordinal, kernel.source, name)
        call("cuLaunchKernel", function, *grid, *block, 0, stream, ctypes.addressof(parameters), 0)
