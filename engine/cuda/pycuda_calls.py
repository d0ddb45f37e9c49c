"""`DriverCalls` through pycuda, which is used wherever it is installed, as on a Jetson.

pycuda has no call that destroys a stream or an event: it does so when the object is dropped. So the only reference
to each is in a list of one item, and clearing that list frees it.
"""

import functools

import numpy as np
import pycuda.driver as cuda

from .driver_device import DriverCalls, Free

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING, for which pycuda has no name


class _Event:
    def __init__(self, stream: list[cuda.Stream]) -> None:
        self.holder = [cuda.Event(cuda.event_flags.DISABLE_TIMING)]
        self._stream = stream

    def record(self) -> None:
        self.holder[0].record(self._stream[0])

    def wait(self) -> None:
        self.holder[0].synchronize()


@functools.cache
def _primary_context() -> cuda.Context:
    cuda.init()
    return cuda.Device(0).retain_primary_context()


class PycudaCalls(DriverCalls):
    def push_context(self) -> None:
        _primary_context().push()

    def pop_context(self) -> None:
        cuda.Context.pop()

    def create_stream(self) -> Free:
        self._stream = [cuda.Stream(_NON_BLOCKING)]
        self.stream = self._stream[0].handle
        return self._stream.clear

    def allocate(self, size: int) -> tuple[int, Free]:
        try:
            allocation = cuda.mem_alloc(size)
        except cuda.MemoryError as error:
            raise MemoryError from error
        return int(allocation), allocation.free

    def allocate_pinned(self, size: int) -> tuple[np.ndarray, Free]:
        array = cuda.pagelocked_empty((size,), np.uint8)
        return array, array.base.free

    def create_event(self) -> tuple[_Event, Free]:
        event = _Event(self._stream)
        return event, event.holder.clear

    def upload(self, target: int, source: np.ndarray) -> None:
        cuda.memcpy_htod_async(target, source, self._stream[0])

    def download(self, target: np.ndarray, source: int) -> None:
        cuda.memcpy_dtoh_async(target, source, self._stream[0])

    def copy(self, target: int, source: int, size: int) -> None:
        cuda.memcpy_dtod_async(target, source, size, self._stream[0])

    def synchronize(self) -> None:
        self._stream[0].synchronize()
