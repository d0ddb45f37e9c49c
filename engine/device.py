"""What a captured frame needs of a GPU."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike


class Device(Protocol):
    """One CUDA stream and its memory, from pycuda or PyTorch. Tensors index and slice along their first axis."""

    @property
    def stream(self) -> int: ...

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any: ...

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray: ...

    def address(self, tensor: Any) -> int: ...

    def upload(self, target: Any, source: np.ndarray) -> None: ...

    def download(self, target: np.ndarray, source: Any) -> None: ...

    def copy(self, target: Any, source: Any) -> None: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record what `work` enqueues, without running it, and return what replays it."""

    def mark(self) -> Callable[[], None]:
        """Return what waits for all that has been enqueued so far, and for nothing later."""

    def synchronize(self) -> None: ...
