"""A `Device` on a PyTorch stream, with PyTorch's allocator and CUDA graphs."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from ...plugins.kernels import Kernel
from ...plugins.loader import call, launch
from .bindings_calls import primary_context


class _Event:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._event, self._stream = torch.cuda.Event(), stream

    def record(self) -> None:
        self._event.record(self._stream)

    def wait(self) -> None:
        self._event.synchronize()


@contextmanager
def _private_cublas_workspace() -> Iterator[None]:
    """Give a capture a cuBLAS workspace that nothing else uses.

    A shared one would be freed along with the first graph that used it, or by a caller's torch.compile.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class TorchDevice:
    """The `Device` of the PyTorch back end."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())  # the weights may still be being prepared there
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @property
    def allocated(self) -> int:
        return torch.cuda.memory_allocated(self._stream.device)

    @contextmanager
    def active(self) -> Iterator[None]:
        # In a new thread PyTorch makes its context current only at its first call, which may come after our launch.
        call("cuCtxPushCurrent", primary_context(self._stream.device.index))
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            call("cuCtxPopCurrent")

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, np.dtype(dtype).name), device=self._stream.device)

    def pinned(self, size: int) -> np.ndarray:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr()

    def upload(self, target: Tensor, source: np.ndarray) -> None:
        target.copy_(torch.from_numpy(source), non_blocking=True)

    def download(self, target: np.ndarray, source: Tensor) -> None:
        torch.from_numpy(target).copy_(source, non_blocking=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def launch(self, kernel: Kernel) -> None:
        launch(kernel, self._stream.cuda_stream)

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        # Replays never overlap, so graphs share their intermediates. A pool lasts only while a graph holds it.
        live_graph = next(iter(self._graphs), None)
        pool = live_graph.pool() if live_graph else None
        graph = torch.cuda.CUDAGraph()
        with _private_cublas_workspace():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):  # this error would hide the one that broke the capture
                    graph.capture_end()
                raise
            graph.capture_end()
        self._graphs.add(graph)
        return graph

    def event(self) -> _Event:
        return _Event(self._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def close(self) -> None:
        self.synchronize()
        torch.cuda.empty_cache()
