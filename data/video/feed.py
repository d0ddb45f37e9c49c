"""What a source of frames must give. A new kind of source is a new feed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ...errors import DiffdetError

MAX_PIXELS = 8192 * 8192
_USUAL_RATE, _MAX_RATE = 30.0, 1000


class Capture(NamedTuple):
    seconds: float
    """From any origin; in a live feed, the `time.monotonic()` of its arrival."""
    samples: Callable[[], np.ndarray]
    """Gives them upright, grey or RGB, of any depth. A frame that is passed over is never converted."""


class Feed(Protocol):
    rate: float
    """Frames a second, on average."""
    frames: int | None
    """About how many there are."""
    live: bool
    """Whether frames come at their own pace, read or not."""

    def __iter__(self) -> Iterator[Capture]: ...

    def interrupt(self) -> None:
        """From another thread: end the frames soon."""

    def close(self) -> None: ...


def plausible_rate(stated: float) -> float:
    return stated if 0 < stated <= _MAX_RATE else _USUAL_RATE


def check_size(name: str, width: float, height: float) -> None:
    if width * height > MAX_PIXELS:
        raise DiffdetError(f"{name} has frames of over {MAX_PIXELS:,} pixels; scale it down")
