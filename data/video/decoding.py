"""The uses of FFmpeg that video files and network streams share."""

import av
import numpy as np
from av.container import InputContainer

from ...errors import DiffdetError
from .feed import MAX_PIXELS, check_size, plausible_rate

# FFmpeg recognises a format by its content, so a playlist or a script with any name could lead it to other files and
# addresses. Only these formats are allowed.
_SELF_CONTAINED_FORMATS = (
    "asf,avi,dhav,dv,flv,ivf,matroska,mov,mpeg,mpegts,mxf,nut,ogg,rm,wtv,"  # containers
    "av1,h263,h264,hevc,m4v,mjpeg,mpegvideo,obu,vc1,vvc,"  # bare streams
    "apng,cine,gif,jpeg_pipe,mpjpeg,ser,yuv4mpegpipe"  # image sequences
)
_DISPLAY_BITS = 12  # colour video of up to this depth is graded for a screen, and fills its range


def open_container(address: str, options: dict[str, str], timeout: float | None = None) -> InputContainer:
    """Open a file or stream with FFmpeg. `options` must hold a `protocol_whitelist`, and `timeout` is in seconds."""
    options = {"format_whitelist": _SELF_CONTAINED_FORMATS, "max_pixels": str(2 * MAX_PIXELS), **options}
    try:
        return av.open(address, options=dict(options), timeout=timeout)
    except UnicodeDecodeError:  # older versions of PyAV insist on titles in UTF-8
        return av.open(address, options=options, timeout=timeout, metadata_errors="replace")  # type: ignore[call-overload]


def video_stream(container: InputContainer, name: str) -> av.VideoStream:
    """Return the container's main video stream. If there is none that can be decoded, close it and raise."""
    try:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise DiffdetError(f"cannot open {name}, which holds no video that FFmpeg decodes; use H.264, for example")
        check_size(name, stream.codec_context.width, stream.codec_context.height)
    except DiffdetError:
        container.close()
        raise
    return stream


def frame_rate(stream: av.VideoStream) -> float:
    return plausible_rate(float(stream.average_rate or stream.guessed_rate or 0))


def frame_samples(frame: av.VideoFrame) -> np.ndarray:
    """Return a frame as an upright array: 8-bit RGB, or for deeper video, grey (h, w) or 16-bit RGB."""
    bits = max(component.bits for component in frame.format.components)
    if bits > 8 and frame.format.name.startswith("gray"):
        samples = frame.to_ndarray()
    else:
        samples = frame.to_ndarray(format="rgb48le" if bits > _DISPLAY_BITS else "rgb24")
    return np.rot90(samples, round(frame.rotation / 90))
