"""The interface of a source of frames. A new kind of source implements `Feed`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ...errors import DiffdetError

MAX_PIXELS = 8192 * 8192
_DEFAULT_RATE, _MAX_RATE = 30.0, 1000


class Capture(NamedTuple):
    """A decoded frame that has not been converted to an array yet."""

    seconds: float
    """The frame's time from any origin. In a live feed, it is the `time.monotonic()` of its arrival."""
    samples: Callable[[], np.ndarray]
    """Returns the upright samples, grey or RGB, of any depth. It is never called for a frame that is skipped."""


class Feed(Protocol):
    """A source of frames: a file, a camera or a network stream."""

    rate: float
    """The average number of frames per second."""
    frames: int | None
    """The approximate number of frames, if it is known."""
    live: bool
    """Whether frames keep arriving even while nobody reads them."""

    def __iter__(self) -> Iterator[Capture]: ...

    def interrupt(self) -> None:
        """Make the iteration end soon. Another thread may call this."""

    def close(self) -> None: ...


def plausible_rate(stated: float) -> float:
    """Return the stated frames per second, or 30 if the source states none or an absurd number."""
    return stated if 0 < stated <= _MAX_RATE else _DEFAULT_RATE


def check_size(name: str, width: float, height: float) -> None:
    if width * height > MAX_PIXELS:
        raise DiffdetError(f"{name} has frames of over {MAX_PIXELS:,} pixels; scale it down")
