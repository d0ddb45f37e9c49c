"""Read video files with PyAV."""

import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import av
from av.container import InputContainer

from ...errors import DiffdetError, plural
from ..signatures import VIDEO, recognise_format
from .containers import is_incomplete
from .decoding import frame_rate, frame_samples, open_container, video_stream
from .feed import Capture, check_size

_MAX_FRAME_GAP = 1.6  # frame periods, beyond which time is missing; pulldown makes some frames 1.5 long


def _explain(path: Path, error: av.FFmpegError) -> str:
    """Return the cause and the remedy for a file that FFmpeg cannot open."""
    if isinstance(error, PermissionError):
        return f"{error.strerror}; check its permissions"
    description = recognise_format(path)
    if description and description != VIDEO:
        return f"it is {description}; name a video file"
    return "it is empty, cut short, a playlist or of another format; check that it is a whole video file"


def open_file(name: str) -> "RecordedFeed":
    """Open a local video file. FFmpeg is allowed no other protocol."""
    if not os.path.isfile(name):  # noqa: PTH113  pathlib raises for a name that is too long
        raise DiffdetError(f"{name} does not exist; check the path")
    try:
        container = open_container(f"file:{Path(name).absolute()}", {"protocol_whitelist": "file"})
    except av.FFmpegError as error:
        raise DiffdetError(f"cannot open {name} as a video: {_explain(Path(name), error)}") from error
    return RecordedFeed(name, container, Path(name))


class RecordedFeed:
    """Yields every frame that can be decoded, and only then raises if some were lost. A local file has a `path`."""

    live = False

    def __init__(self, name: str, container: InputContainer, path: Path | None = None) -> None:
        self._name, self._container, self._path = name, container, path
        self._stream = video_stream(container, name)
        self._stream.codec_context.thread_type = "AUTO"
        self._damaged = False
        # A transport stream's packet counter also breaks where two recordings are joined. So a break counts as damage
        # only if time is missing too.
        self._counter_broken = self._time_missing = False
        self.rate = frame_rate(self._stream)
        self.frames = round((self._container.duration or 0) / av.time_base * self.rate) or None

    def _packets(self) -> Iterator[av.Packet]:
        try:
            for packet in self._container.demux(self._stream):
                if packet.is_corrupt and self._container.format.name != "mpegts":
                    self._damaged = True
                elif packet.size:  # an empty one repeats a frame, but would end the decoder
                    self._counter_broken |= packet.is_corrupt
                    yield packet
        except av.FFmpegError:
            self._damaged = True

    def _decoded(self) -> Iterator[av.VideoFrame]:
        seen_key_frame = False  # a recording of a broadcast may start between two key frames
        for packet in itertools.chain(self._packets(), [None]):  # None drains the decoder
            seen_key_frame = seen_key_frame or packet is None or packet.is_keyframe
            try:
                yield from self._stream.decode(packet)
            except av.FFmpegError:
                self._damaged |= seen_key_frame

    def __iter__(self) -> Iterator[Capture]:
        count, seconds = 0, -1 / self.rate
        for frame in self._decoded():
            if frame.is_corrupt:  # the decoder patched it with parts of other frames
                self._damaged = True
                continue
            check_size(self._name, frame.width, frame.height)
            # Bare streams have no times, and in joined files they start again.
            stated = None
            if frame.pts is not None and self._stream.time_base is not None:
                stated = float(frame.pts * self._stream.time_base)
            if count and stated is not None and stated > seconds + _MAX_FRAME_GAP / self.rate:
                self._time_missing = True
            if stated is not None and (count == 0 or stated > seconds):
                seconds = stated
            else:
                seconds += 1 / self.rate
            count += 1
            yield Capture(seconds, functools.partial(frame_samples, frame))
        lost = self._damaged or (self._counter_broken and self._time_missing)
        if lost or (self._path and is_incomplete(self._path, self._container.format.name)):
            raise DiffdetError(
                f"{self._name} is cut short or damaged, and gave {plural(count, 'frame')}; copy it again"
            )

    def interrupt(self) -> None:
        """Do nothing, because no other thread reads a recording."""

    def close(self) -> None:
        self._container.close()
