"""What a source of frames must give. A new kind of source is a new feed."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ...errors import DiffdetError

MAX_PIXELS = 8192 * 8192
_USUAL_RATE, _MAX_RATE = 30.0, 1000


class Feed(Protocol):
    rate: float
    """Frames a second, on average."""
    frames: int | None
    """About how many there are."""

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
        """Each frame's time in seconds, from any origin, and its upright samples: grey or RGB, of any depth."""

    def close(self) -> None: ...


def plausible_rate(stated: float) -> float:
    return stated if 0 < stated <= _MAX_RATE else _USUAL_RATE


def check_size(name: str, width: float, height: float) -> None:
    if width * height > MAX_PIXELS:
        raise DiffdetError(f"{name} has frames of over {MAX_PIXELS:,} pixels; scale it down")
