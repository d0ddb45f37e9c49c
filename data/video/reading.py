"""Read a video's frames as 8-bit RGB."""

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
    """One frame of a `Video`.

    Attributes:
        number: its position among all the source's frames, from 0. Skipped and dropped frames leave gaps.
        time: the seconds since the first frame.
        pixels: the frame as 8-bit RGB (h, w, 3).
        levels: the stored values that became 0 and 255, or None if 8-bit samples stayed as they were.
        received: when a live frame arrived, as `time.time()` gives it. It is None for a file.
    """

    number: int
    time: float
    pixels: np.ndarray
    levels: Levels | None
    received: float | None = None


def _open_feed(source: str, reconnects: int) -> Feed:
    if source.startswith(CAMERA_PREFIX):
        return CameraFeed(source)
    return open_address(source, reconnects) if is_address(source) else open_file(source)


class Video:
    """The frames of a video file, a camera or a network stream, as 8-bit RGB arrays (h, w, 3).

    Use it as a context manager, and iterate over it or pass it to `Detector.watch`. A live source always gives its
    newest frame, and counts the others as `dropped`.

    Args:
        source: a file's path, a camera (0, "camera:0" or "camera:GSTREAMER PIPELINE"), or an rtsp, http or udp address.
        bands: one band or three, counted from 1, to take as grey or as red, green and blue.
        levels: the stored values that become 0 and 255. By default they are measured for more than 8 bits.
        encoding: "linear", "power" or "decibels". By default it is recognised.
        stride: take every n-th frame.
        reconnects: how many times in a row to try to reconnect to a lost stream.

    Attributes:
        name: the source's name, without any password.
        live: whether frames arrive at their own pace, as from a camera or a stream.
        rate: the frames per second, after `stride`.
        frames: the approximate number of frames after `stride`, or None if it is not known.

    Raises:
        DiffdetError: if an option is invalid or the source cannot be opened. Iterating raises it after the last good
            frame of a damaged file, when a stream is lost for good, and if there is no frame at all.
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
        self._read_options = ReadOptions(bands, levels, encoding)
        source = f"{CAMERA_PREFIX}{source}" if isinstance(source, int) else os.fspath(source)
        self.name = camera_name(source) if is_camera(source) else source
        feed = _open_feed(source, reconnects)
        self.live, self.rate = feed.live, feed.rate / stride
        self.frames = math.ceil(feed.frames / stride) if feed.frames else None
        self._captures = NewestFrame(feed, stride) if feed.live else EveryFrame(feed, stride)
        self._close = weakref.finalize(self, self._captures.close)
        self._frames = self._read()

    @property
    def dropped(self) -> int:
        """The number of frames that a newer one replaced before they were read, without those that `stride` skips."""
        return self._captures.dropped

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, *_: object) -> None:
        self._frames.close()  # so that nothing reads from a closed feed
        self._close()

    def __iter__(self) -> Iterator[np.ndarray]:
        return (frame.pixels for frame in self._frames)

    def timed(self) -> Iterator[Frame]:
        """Iterate over the frames with their numbers, times and levels.

        Returns:
            An iterator of `Frame`. It shares its position with iterating over the video itself.

        Raises:
            DiffdetError: while iterating, as described for the class.
        """
        return self._frames

    def _read(self) -> Generator[Frame, None, None]:
        steady, start = SteadyLevels(self._read_options), None
        for number, (seconds, read_samples) in self._captures:
            if start is None:
                start = seconds
            samples = chosen_bands(read_samples(), self._read_options, self.name)
            levels = steady.update(samples)
            received = time.time() - (time.monotonic() - seconds) if self.live else None
            yield Frame(number, seconds - start, to_rgb(samples, levels), levels, received)
        if start is None:
            raise DiffdetError(f"{self.name} gave no frame; check that it plays")
