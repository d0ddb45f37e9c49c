"""Write video that browsers play: H.264 in 4:2:0, in an MP4 file with its index first."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

_TICKS_PER_SECOND = 90_000  # all usual frame rates divide it
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's numbers for how it converts RGB; unless told, players guess by the size


class _Encoder:
    """Encodes RGB frames into a file, which it opens at the first frame because that gives the size."""

    def __init__(self, path: Path, rate: float, live: bool) -> None:
        self._path, self._rate, self._live = path, rate, live
        self._container: OutputContainer | None = None
        self._tick = -1

    def _start(self, height: int, width: int) -> None:
        muxer_options = {"movflags": "faststart"}
        codec_options = {"preset": "ultrafast", "crf": "23"}  # a slower preset would hold a GPU back
        if self._live:  # fragments of a second each, so that the file plays up to the last one, however the run ends
            muxer_options = {
                "movflags": "empty_moov+default_base_moof",
                "frag_duration": "1000000",
                "flush_packets": "1",
            }
            codec_options["tune"] = "zerolatency"
        self._container = av.open(f"file:{self._path.absolute()}", "w", "mp4", container_options=muxer_options)
        stated_rate = max(Fraction(self._rate).limit_denominator(1001), Fraction(1, 1001))
        self._stream = self._container.add_stream("libx264", stated_rate, codec_options)
        codec = self._stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height, width, "yuv420p"
        codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE
        codec.time_base = self._stream.time_base = Fraction(1, _TICKS_PER_SECOND)
        codec.thread_type = "SLICE" if self._live else "AUTO"

    def add(self, pixels: np.ndarray, seconds: float | None = None) -> None:
        """Append an RGB frame (h, w, 3) at the time `seconds`, or by default one frame period after the last."""
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:  # 4:2:0 has one colour for 2 x 2 pixels
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        period = round(_TICKS_PER_SECOND / self._rate)
        if self._container is None:
            self._start(pixels.shape[0], pixels.shape[1])
            self._tick = -period
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        if seconds is None:
            self._tick += period
        else:
            self._tick = max(self._tick + 1, round(seconds * _TICKS_PER_SECOND))  # time stamps must increase
        frame.pts, frame.time_base = self._tick, Fraction(1, _TICKS_PER_SECOND)
        self._mux(frame)

    def _mux(self, frame: av.VideoFrame | None) -> None:
        """Encode a frame and write its packets. None flushes the encoder."""
        assert self._container is not None
        for packet in self._stream.encode(frame):
            packet.duration = round(_TICKS_PER_SECOND / self._rate)  # without one, the last frame is cut off
            self._container.mux(packet)

    def close(self) -> None:
        if self._container is not None:
            with self._container:
                self._mux(None)


@contextmanager
def video_writer(path: Path, rate: float, live: bool = False) -> Iterator[Callable[..., None]]:
    """Yield `add(pixels, seconds=None)`, which appends an RGB frame. A write that fails raises OSError."""
    encoder = _Encoder(path, rate, live)
    try:
        try:
            yield encoder.add
        except BaseException:
            with suppress(av.FFmpegError):
                encoder.close()
            raise
        encoder.close()
    except av.FFmpegError as error:
        raise OSError(error.errno or errno.EIO, error.strerror) from error
