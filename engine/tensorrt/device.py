"""`Device` on pycuda, in the GPU's primary context. pycuda has no graphs, so cuda-bindings captures."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pycuda.driver as cuda
from cuda.bindings import driver
from numpy.typing import DTypeLike

from ...errors import DiffdetError


@dataclass(frozen=True)
class Buffer:
    """A contiguous array in device memory."""

    allocation: Any  # frees the memory once no view refers to it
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


def _checked(call: str, *arguments: object) -> Any:
    """Call the driver through cuda-bindings, which returns (status, *results)."""
    status, *results = getattr(driver, call)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{call} failed: {status!r}")
    return results[0] if results else None


def _same_layout(target: Buffer | np.ndarray, source: Buffer | np.ndarray) -> None:
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        raise RuntimeError(f"cannot copy {source.dtype} {source.shape} into {target.dtype} {target.shape}")


class CudaDevice:
    def __init__(self) -> None:
        cuda.init()
        self._context = cuda.Device(0).retain_primary_context()  # shared with TensorRT, torch and CuPy
        with self.active():
            self._stream = cuda.Stream(1)  # CU_STREAM_NON_BLOCKING: others' work cannot break a capture
        self.stream: int = self._stream.handle

    @contextmanager
    def active(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        finally:
            cuda.Context.pop()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            allocation = cuda.mem_alloc(max(size, 1))
        except cuda.MemoryError as error:
            raise DiffdetError(
                f"the GPU has no room for {size >> 20} MB more; use fewer boxes or a smaller batch"
            ) from error
        return Buffer(allocation, int(allocation), tuple(shape), np.dtype(dtype))

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return cuda.pagelocked_empty(shape, dtype)

    def address(self, tensor: Buffer) -> int:
        return tensor.address

    def upload(self, target: Buffer, source: np.ndarray) -> None:
        _same_layout(target, source)
        cuda.memcpy_htod_async(target.address, source, self._stream)

    def download(self, target: np.ndarray, source: Buffer) -> None:
        _same_layout(target, source)
        cuda.memcpy_dtoh_async(target, source.address, self._stream)

    def copy(self, target: Buffer, source: Buffer) -> None:
        _same_layout(target, source)
        cuda.memcpy_dtod_async(target.address, source.address, source.nbytes, self._stream)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        _checked("cuStreamBeginCapture", self.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            work()
        finally:
            graph = _checked("cuStreamEndCapture", self.stream)
        executable = _checked("cuGraphInstantiate", graph, 0)
        _checked("cuGraphDestroy", graph)

        def replay() -> None:
            _checked("cuGraphLaunch", executable, self.stream)

        weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
        return replay

    def mark(self) -> Callable[[], None]:
        event = cuda.Event(cuda.event_flags.DISABLE_TIMING)
        event.record(self._stream)
        return event.synchronize

    def synchronize(self) -> None:
        self._stream.synchronize()
