"""A `Device` on the CUDA driver API. It works in the GPU's primary context, as TensorRT, PyTorch and CuPy do."""

import functools
import math
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

from ...errors import DiffdetError
from ...plugins.kernels import Kernel
from ...plugins.loader import CudaError, call, launch
from .device import Event

Free: TypeAlias = Callable[[], object]
"""A function that frees one resource: memory, a stream, an event or a graph."""


class _Allocation:
    """A token that a buffer and all its views refer to. Their memory is freed once the token is dropped."""


@dataclass(frozen=True)
class Buffer:
    """A contiguous array in device memory. Indexing or slicing its first axis gives a view."""

    allocation: _Allocation
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: int | slice) -> "Buffer":
        if isinstance(index, slice):
            rows = range(self.shape[0])[index]
            return replace(self[rows.start], shape=(len(rows), *self.shape[1:]))
        if not 0 <= index < self.shape[0]:
            raise IndexError(f"index {index} of a buffer shaped {self.shape}")
        return Buffer(self.allocation, self.address + index * self.nbytes // self.shape[0], self.shape[1:], self.dtype)


class _Graph:
    def __init__(self, executable: driver.CUgraphExec, stream: int) -> None:
        self._executable, self._stream = executable, stream

    def replay(self) -> None:
        call("cuGraphLaunch", self._executable, self._stream)


def _check_same_layout(target: Buffer | np.ndarray, source: Buffer | np.ndarray) -> None:
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        raise RuntimeError(f"cannot copy {source.dtype} {source.shape} into {target.dtype} {target.shape}")


class DriverCalls(ABC):
    """The driver calls that pycuda and cuda-bindings both offer, on one stream.

    The stream is non-blocking, so another library's work on the default stream cannot break a capture.
    Every method that creates a resource also returns the function that frees it. Sizes are in bytes.
    """

    stream: int

    @abstractmethod
    def push_context(self) -> None: ...

    @abstractmethod
    def pop_context(self) -> None: ...

    @abstractmethod
    def create_stream(self) -> Free: ...

    @abstractmethod
    def allocate(self, size: int) -> tuple[int, Free]:
        """Return the address of new device memory. Raise MemoryError if the GPU is full."""

    @abstractmethod
    def allocate_pinned(self, size: int) -> tuple[np.ndarray, Free]: ...

    @abstractmethod
    def create_event(self) -> tuple[Event, Free]: ...

    @abstractmethod
    def upload(self, target: int, source: np.ndarray) -> None: ...

    @abstractmethod
    def download(self, target: np.ndarray, source: int) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, size: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...


class DriverDevice:
    """The `Device` of the TensorRT back end.

    Graphs and kernels go through cuda-bindings, since pycuda has no graphs. Everything else goes through `calls`.

    Python may drop a buffer in any thread, or during a capture, where freeing it would be unsafe. So a dropped buffer
    is only queued. The queue is freed at the end of `active()` and before an allocation, once the stream is idle.
    """

    def __init__(self, calls: DriverCalls) -> None:
        self._calls = calls
        self._resources: dict[object, tuple[Free, int]] = {}  # how to free each, and its bytes on the device
        self._dropped: deque[object] = deque()  # keys of `_resources`
        self.allocated = 0
        with self.active():
            self._track(self, calls.create_stream())
        self.stream = calls.stream

    def _track(self, holder: object, free: Free, size: int = 0) -> None:
        """Arrange for `free` to be called after `holder` is dropped, or when the device is closed."""
        key = object()
        self._resources[key] = free, size
        self.allocated += size
        weakref.finalize(holder, self._dropped.append, key)

    def _free_dropped(self) -> None:
        if self._dropped and self._resources:
            self.synchronize()
            while self._dropped:
                free, size = self._resources.pop(self._dropped.popleft())
                free()
                self.allocated -= size

    @contextmanager
    def active(self) -> Iterator[None]:
        self._calls.push_context()
        try:
            yield
            self._free_dropped()
        finally:
            self._calls.pop_context()

    def close(self) -> None:
        with self.active():
            self.synchronize()
            while self._resources:
                _, (free, _) = self._resources.popitem()  # in reverse order, so the stream goes last
                free()
        self.allocated = 0

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        self._free_dropped()
        size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
        try:
            address, free = self._calls.allocate(size)
        except MemoryError as error:
            message = f"the GPU has no room for {size >> 20} MB more; use fewer boxes or a smaller batch"
            raise DiffdetError(message) from error
        buffer = Buffer(_Allocation(), address, tuple(shape), np.dtype(dtype))
        self._track(buffer.allocation, free, size)
        return buffer

    def pinned(self, size: int) -> np.ndarray:
        array, free = self._calls.allocate_pinned(size)
        self._track(array, free)
        return array

    def event(self) -> Event:
        event, free = self._calls.create_event()
        self._track(event, free)
        return event

    def address(self, tensor: Buffer) -> int:
        return tensor.address

    def upload(self, target: Buffer, source: np.ndarray) -> None:
        _check_same_layout(target, source)
        self._calls.upload(target.address, source)

    def download(self, target: np.ndarray, source: Buffer) -> None:
        _check_same_layout(target, source)
        self._calls.download(target, source.address)

    def copy(self, target: Buffer, source: Buffer) -> None:
        _check_same_layout(target, source)
        self._calls.copy(target.address, source.address, source.nbytes)

    def launch(self, kernel: Kernel) -> None:
        launch(kernel, self.stream)

    def synchronize(self) -> None:
        self._calls.synchronize()

    def capture(self, work: Callable[[], object]) -> _Graph:
        call("cuStreamBeginCapture", self.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            work()
        except BaseException:
            with suppress(CudaError):  # this error would hide the one that broke the capture
                call("cuGraphDestroy", call("cuStreamEndCapture", self.stream))
            raise
        captured = call("cuStreamEndCapture", self.stream)
        try:
            executable = call("cuGraphInstantiate", captured, 0)
        finally:
            call("cuGraphDestroy", captured)
        graph = _Graph(executable, self.stream)
        self._track(graph, functools.partial(call, "cuGraphExecDestroy", executable))
        return graph
