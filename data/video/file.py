"""Video files, through PyAV."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from ...errors import DiffdetError
from .containers import is_incomplete
from .feed import MAX_PIXELS, check_size, plausible_rate

# FFmpeg goes by content, and a playlist or a script of any name would lead it to other files and addresses.
_SELF_CONTAINED = (
    "asf,avi,dhav,dv,flv,ivf,matroska,mov,mpeg,mpegts,mxf,nut,ogg,rm,wtv,"  # containers
    "av1,h263,h264,hevc,m4v,mjpeg,mpegvideo,obu,vc1,vvc,"  # bare streams
    "apng,cine,gif,jpeg_pipe,mpjpeg,ser,yuv4mpegpipe"  # runs of pictures
)
_OPTIONS = {"format_whitelist": _SELF_CONTAINED, "protocol_whitelist": "file", "max_pixels": str(2 * MAX_PIXELS)}
_LATE = 1.6  # frame periods; pulldown makes some frames 1.5 long
_DISPLAY_BITS = 12  # colour video of up to this depth is graded for a screen, and fills its range


def _open(path: Path) -> Any:
    address = f"file:{path.absolute()}"
    try:
        return av.open(address, options=dict(_OPTIONS))
    except UnicodeDecodeError:  # older versions of PyAV insist on titles in UTF-8
        return av.open(address, options=dict(_OPTIONS), metadata_errors="replace")  # type: ignore[call-overload]


def _samples(frame: Any) -> np.ndarray:
    bits = max(component.bits for component in frame.format.components)
    if bits > 8 and frame.format.name.startswith("gray"):
        samples = frame.to_ndarray()
    else:
        samples = frame.to_ndarray(format="rgb48le" if bits > _DISPLAY_BITS else "rgb24")
    return np.rot90(samples, round(frame.rotation / 90))


class FileFeed:
    """Gives every frame that can be decoded, and only then raises if some were lost."""

    def __init__(self, name: str) -> None:
        self._name, path = name, Path(name)
        if not os.path.isfile(name):  # noqa: PTH113  pathlib raises for a name that is too long
            raise DiffdetError(f"{name} does not exist; check the path")
        try:
            self._container = _open(path)
        except av.FFmpegError as error:
            cause = error.strerror if isinstance(error, PermissionError) else "it is empty, cut short or a playlist"
            raise DiffdetError(f"cannot open {name} as a video ({cause}); replace it") from error
        try:
            self._stream = self._container.streams.best("video")
            if self._stream is None or self._stream.codec_context is None:
                raise DiffdetError(f"cannot open {name}, which holds no video that FFmpeg decodes; replace it")
            check_size(name, self._stream.codec_context.width, self._stream.codec_context.height)
        except DiffdetError:
            self.close()
            raise
        self._stream.codec_context.thread_type = "AUTO"
        self._damaged = False
        # A transport stream's count of packets also breaks where two recordings are joined, but no time is missing.
        self._broken_count = self._time_missing = False
        self.rate = plausible_rate(float(self._stream.average_rate or self._stream.guessed_rate or 0))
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

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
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
            yield seconds, _samples(frame)
        lost = self._damaged or (self._broken_count and self._time_missing)
        if lost or is_incomplete(Path(self._name), self._container.format.name):
            raise DiffdetError(f"{self._name} is cut short or damaged, and gave {count} frames; copy it again")

    def close(self) -> None:
        self._container.close()
