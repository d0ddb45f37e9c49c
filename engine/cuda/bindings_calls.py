"""`DriverCalls` through cuda-bindings, which needs a driver but no CUDA toolkit."""

import ctypes
import functools

import numpy as np
from cuda.bindings import driver

from ...plugins.loader import CudaError, call
from .driver_device import DriverCalls, Free


class _Event:
    def __init__(self, stream: int) -> None:
        self.handle = call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._stream = stream

    def record(self) -> None:
        call("cuEventRecord", self.handle, self._stream)

    def wait(self) -> None:
        call("cuEventSynchronize", self.handle)


@functools.cache
def primary_context(ordinal: int) -> driver.CUcontext:
    """Return a GPU's primary context. Like the CUDA runtime, diffdet keeps it for the life of the process."""
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


class BindingsCalls(DriverCalls):
    def push_context(self) -> None:
        call("cuCtxPushCurrent", primary_context(0))

    def pop_context(self) -> None:
        call("cuCtxPopCurrent")

    def create_stream(self) -> Free:
        self.stream = int(call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        return functools.partial(call, "cuStreamDestroy", self.stream)

    def allocate(self, size: int) -> tuple[int, Free]:
        try:
            address = int(call("cuMemAlloc", size))
        except CudaError as error:
            if error.out_of_memory:
                raise MemoryError from error
            raise
        return address, functools.partial(call, "cuMemFree", address)

    def allocate_pinned(self, size: int) -> tuple[np.ndarray, Free]:
        address = call("cuMemHostAlloc", size, 0)
        array = np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(address))
        return array, functools.partial(call, "cuMemFreeHost", address)

    def create_event(self) -> tuple[_Event, Free]:
        event = _Event(self.stream)
        return event, functools.partial(call, "cuEventDestroy", event.handle)

    def upload(self, target: int, source: np.ndarray) -> None:
        call("cuMemcpyHtoDAsync", target, source, source.nbytes, self.stream)

    def download(self, target: np.ndarray, source: int) -> None:
        call("cuMemcpyDtoHAsync", target, source, target.nbytes, self.stream)

    def copy(self, target: int, source: int, size: int) -> None:
        call("cuMemcpyDtoDAsync", target, source, size, self.stream)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.stream)
