"""A video's frames as 8-bit RGB."""

import math
import os
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import DiffdetError, check_whole
from ..addresses import is_address
from ..levels import ReadOptions, SteadyLevels, chosen_bands, to_rgb
from ..measuring import Levels
from ..sources import CAMERA_PREFIX, camera_name, is_camera
from .camera import CameraFeed
from .feed import Feed
from .file import open_file
from .network import open_address
from .pacing import EveryFrame, NewestFrame

_MAX_COUNT = 1_000_000


class Frame(NamedTuple):
    number: int
    """Among all that the source gave, so those passed over leave gaps."""
    time: float
    """Seconds after the first frame."""
    pixels: np.ndarray
    levels: Levels | None
    """None if its samples had 8 bits, and stayed as they were."""
    received: float | None = None
    """When a live frame arrived, as from `time.time()`."""


def _open(source: str, reconnects: int) -> Feed:
    if source.startswith(CAMERA_PREFIX):
        return CameraFeed(source)
    return open_address(source, reconnects) if is_address(source) else open_file(source)


class Video:
    """The RGB frames of a file, a camera (0, "camera:0", "camera:GSTREAMER PIPELINE") or a network stream's address.

    Use it as a context manager, and iterate over it. `bands`, `levels` and `encoding` are as for a detector.
    A damaged file gives the frames that it has, and then raises.

    `stride` takes every n-th frame. A `live` source always gives its newest frame, and counts those `dropped`.
    A stream that is lost is opened again up to `reconnects` times in a row, and then raises.
    """

    def __init__(
        self,
        source: str | int | os.PathLike[str],
        bands: Sequence[int] | None = None,
        levels: Sequence[float] | None = None,
        encoding: str | None = None,
        *,
        stride: int = 1,
        reconnects: int = 5,
    ) -> None:
        check_whole("stride", stride, 1, _MAX_COUNT)
        check_whole("reconnects", reconnects, 0, _MAX_COUNT)
        self._reading = ReadOptions(
            None if bands is None else tuple(bands), None if levels is None else tuple(levels), encoding
        )
        source = f"{CAMERA_PREFIX}{source}" if isinstance(source, int) else os.fspath(source)
        self.name = camera_name(source) if is_camera(source) else source
        feed = _open(source, reconnects)
        self.live, self.rate = feed.live, feed.rate / stride
        self.frames = math.ceil(feed.frames / stride) if feed.frames else None
        self._captures = NewestFrame(feed, stride) if feed.live else EveryFrame(feed, stride)
        self._close = weakref.finalize(self, self._captures.close)
        self._timed = self._read()

    @property
    def dropped(self) -> int:
        """The frames that a newer one replaced before they were asked for. Those that `stride` skips do not count."""
        return self._captures.dropped

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self._timed.close()  # so that nothing reads from a closed feed
        self._close()

    def __iter__(self) -> Iterator[np.ndarray]:
        return (frame.pixels for frame in self._timed)

    def timed(self) -> Iterator[Frame]:
        """The same frames, each with its number, its time and its levels."""
        return self._timed

    def _read(self) -> Generator[Frame, None, None]:
        steady, start = SteadyLevels(self._reading), None
        for number, (seconds, stored) in self._captures:
            start = seconds if start is None else start
            samples = chosen_bands(stored(), self._reading, self.name)
            levels = steady.follow(samples)
            received = time.time() - (time.monotonic() - seconds) if self.live else None
            yield Frame(number, seconds - start, to_rgb(samples, levels), levels, received)
        if start is None:
            raise DiffdetError(f"{self.name} gave no frame; check that it plays")
