"""The interface to a GPU that the TensorRT and PyTorch back ends share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from ...plugins.kernels import Kernel

TensorT = TypeVar("TensorT")


class Event(Protocol):
    """A CUDA event on the device's stream."""

    def record(self) -> None:
        """Mark the end of the work that has been enqueued so far."""

    def wait(self) -> None:
        """Block until the work before the last `record` is done. Later work is not waited for."""


class CudaGraph(Protocol):
    def replay(self) -> None:
        """Enqueue the captured work."""


class Device(Protocol[TensorT]):
    """One CUDA stream and its memory, from pycuda, cuda-bindings or PyTorch.

    Call every method but `close` inside `active()`. Tensors can be indexed and sliced along their first axis.
    Tensors, events and graphs are freed once they are dropped, but never while enqueued work may still use them.
    """

    @property
    def allocated(self) -> int:
        """The bytes of device memory in use."""

    def active(self) -> AbstractContextManager[object]:
        """Make the GPU's primary context current in this thread."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> TensorT:
        """Allocate an uninitialised tensor on the device."""

    def pinned(self, size: int) -> np.ndarray:
        """Allocate `size` bytes of page-locked host memory. Keep the array until the copies that use it are done."""

    def address(self, tensor: TensorT) -> int:
        """Return the device address of the tensor's first element."""

    def upload(self, target: TensorT, source: np.ndarray) -> None:
        """Enqueue a copy from the host to the device."""

    def download(self, target: np.ndarray, source: TensorT) -> None:
        """Enqueue a copy from the device to the host."""

    def copy(self, target: TensorT, source: TensorT) -> None:
        """Enqueue a copy within the device."""

    def launch(self, kernel: "Kernel") -> None:
        """Enqueue one of the kernels in `plugins/`."""

    def capture(self, work: Callable[[], object]) -> CudaGraph:
        """Capture what `work` enqueues, without running it. If that fails, raise the first error."""

    def event(self) -> Event:
        """Create an event on the stream."""

    def synchronize(self) -> None:
        """Block until all enqueued work is done."""

    def close(self) -> None:
        """Free everything that the device has allocated."""
