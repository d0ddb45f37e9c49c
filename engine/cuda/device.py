"""What a captured frame needs of a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

if TYPE_CHECKING:
    from ...plugins.kernels import Kernel


class Event(Protocol):
    def record(self) -> None:
        """Mark the end of all that has been enqueued so far."""

    def wait(self) -> None:
        """Wait for that mark, and for nothing later."""


class CudaGraph(Protocol):
    def replay(self) -> None: ...


class Device(Protocol):
    """One CUDA stream and its memory, from pycuda, cuda-bindings or PyTorch.

    Apart from `close`, call it only inside `active()`. Its tensors index and slice along their first axis.
    Whatever it makes is freed once it is dropped, and never while enqueued work may still use it.
    """

    @property
    def allocated(self) -> int:
        """Bytes of device memory in use."""

    def active(self) -> AbstractContextManager[object]:
        """Make the GPU's primary context current in this thread."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any: ...

    def pinned(self, size: int) -> np.ndarray:
        """Page-locked bytes on the host. Keep them until the copies that use them are done."""

    def address(self, tensor: Any) -> int: ...

    def upload(self, target: Any, source: np.ndarray) -> None: ...

    def download(self, target: np.ndarray, source: Any) -> None: ...

    def copy(self, target: Any, source: Any) -> None: ...

    def launch(self, kernel: "Kernel") -> None: ...

    def capture(self, work: Callable[[], object]) -> CudaGraph:
        """Record what `work` enqueues, without running it. If that fails, the first error is raised."""

    def event(self) -> Event: ...

    def synchronize(self) -> None: ...

    def close(self) -> None:
        """Free all that it has made."""
