"""A video's frames as 8-bit RGB."""

import os
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import DiffdetError
from ..levels import Reading, SteadyLevels, chosen_bands, to_rgb
from ..measuring import Levels
from ..sources import CAMERA
from .camera import CameraFeed
from .feed import Feed
from .file import FileFeed


class Frame(NamedTuple):
    number: int
    time: float
    """Seconds after the first frame."""
    pixels: np.ndarray
    levels: Levels | None
    """None if its samples had 8 bits, and stayed as they were."""


class Video:
    """The RGB frames of a file, of camera number `source`, or of "camera:N" or "camera:GSTREAMER PIPELINE".

    Use it as a context manager, and iterate over it. `bands`, `levels` and `encoding` are as for a detector.
    A damaged file gives the frames that it has, and then raises.
    """

    def __init__(
        self,
        source: str | int | os.PathLike[str],
        bands: Sequence[int] | None = None,
        levels: Sequence[float] | None = None,
        encoding: str | None = None,
    ) -> None:
        self.name = f"{CAMERA}{source}" if isinstance(source, int) else os.fspath(source)
        self.live = self.name.startswith(CAMERA)
        self._reading = Reading(
            None if bands is None else tuple(bands), None if levels is None else tuple(levels), encoding
        )
        self._feed: Feed = CameraFeed(self.name) if self.live else FileFeed(self.name)
        self.rate, self.frames = self._feed.rate, self._feed.frames
        self._timed = self._read()

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self._timed.close()  # so that nothing reads from a closed feed
        self._feed.close()

    def __iter__(self) -> Iterator[np.ndarray]:
        return (frame.pixels for frame in self._timed)

    def timed(self) -> Iterator[Frame]:
        """The same frames, each with its number, its time and its levels."""
        return self._timed

    def _read(self) -> Generator[Frame, None, None]:
        steady, start = SteadyLevels(self._reading), None
        for number, (seconds, stored) in enumerate(self._feed):
            start = seconds if start is None else start
            samples = chosen_bands(stored, self._reading, self.name)
            levels = steady.follow(samples)
            yield Frame(number, seconds - start, to_rgb(samples, levels), levels)
        if start is None:
            raise DiffdetError(f"{self.name} gave no frame; check that it plays")
