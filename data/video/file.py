"""Video files, through PyAV."""

import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av

from ...errors import DiffdetError
from .containers import is_incomplete
from .decoding import open_container, rate_of, samples_of, video_stream
from .feed import Capture, check_size

_LATE = 1.6  # frame periods; pulldown makes some frames 1.5 long


def open_file(name: str) -> "RecordedFeed":
    if not os.path.isfile(name):  # noqa: PTH113  pathlib raises for a name that is too long
        raise DiffdetError(f"{name} does not exist; check the path")
    try:
        container = open_container(f"file:{Path(name).absolute()}", {"protocol_whitelist": "file"})
    except av.FFmpegError as error:
        cause = error.strerror if isinstance(error, PermissionError) else "it is empty, cut short or a playlist"
        raise DiffdetError(f"cannot open {name} as a video ({cause}); replace it") from error
    return RecordedFeed(name, container, Path(name))


class RecordedFeed:
    """Gives every frame that can be decoded, and only then raises if some were lost. A local file has a `path`."""

    live = False

    def __init__(self, name: str, container: Any, path: Path | None = None) -> None:
        self._name, self._container, self._path = name, container, path
        self._stream = video_stream(container, name)
        self._stream.codec_context.thread_type = "AUTO"
        self._damaged = False
        # A transport stream's count of packets also breaks where two recordings are joined, but no time is missing.
        self._broken_count = self._time_missing = False
        self.rate = rate_of(self._stream)
        self.frames = round((self._container.duration or 0) / av.time_base * self.rate) or None

    def _packets(self) -> Iterator[Any]:
        try:
            for packet in self._container.demux(self._stream):
                if packet.is_corrupt and self._container.format.name != "mpegts":
                    self._damaged = True
                elif packet.size:  # an empty one repeats a frame, but would end the decoder
                    self._broken_count |= packet.is_corrupt
                    yield packet
        except av.FFmpegError:
            self._damaged = True

    def _decoded(self) -> Iterator[Any]:
        begun = False  # a recording of a broadcast may start between two key frames
        for packet in itertools.chain(self._packets(), [None]):  # None drains the decoder
            begun = begun or packet is None or packet.is_keyframe
            try:
                yield from self._stream.decode(packet)
            except av.FFmpegError:
                self._damaged |= begun

    def __iter__(self) -> Iterator[Capture]:
        count, seconds = 0, -1 / self.rate
        for frame in self._decoded():
            if frame.is_corrupt:  # the decoder patched it with parts of other frames
                self._damaged = True
                continue
            check_size(self._name, frame.width, frame.height)
            # Bare streams have no times, and in joined files they start again.
            stated = None if frame.pts is None else float(frame.pts * self._stream.time_base)
            if count and stated is not None and stated > seconds + _LATE / self.rate:
                self._time_missing = True
            seconds = stated if stated is not None and (stated > seconds or not count) else seconds + 1 / self.rate
            count += 1
            yield Capture(seconds, functools.partial(samples_of, frame))
        lost = self._damaged or (self._broken_count and self._time_missing)
        if lost or (self._path and is_incomplete(self._path, self._container.format.name)):
            raise DiffdetError(f"{self._name} is cut short or damaged, and gave {count} frames; copy it again")

    def interrupt(self) -> None:
        """No other thread reads a recording."""

    def close(self) -> None:
        self._container.close()
