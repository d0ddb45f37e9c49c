"""What files and network streams share of FFmpeg."""

from typing import Any

import av
import numpy as np

from ...errors import DiffdetError
from .feed import MAX_PIXELS, check_size, plausible_rate

# FFmpeg goes by content, and a playlist or a script of any name would lead it to other files and addresses.
SELF_CONTAINED = (
    "asf,avi,dhav,dv,flv,ivf,matroska,mov,mpeg,mpegts,mxf,nut,ogg,rm,wtv,"  # containers
    "av1,h263,h264,hevc,m4v,mjpeg,mpegvideo,obu,vc1,vvc,"  # bare streams
    "apng,cine,gif,jpeg_pipe,mpjpeg,ser,yuv4mpegpipe"  # runs of pictures
)
_DISPLAY_BITS = 12  # colour video of up to this depth is graded for a screen, and fills its range


def open_container(address: str, options: dict[str, str], timeout: float | None = None) -> Any:
    """`options` must hold a `protocol_whitelist`."""
    options = {"format_whitelist": SELF_CONTAINED, "max_pixels": str(2 * MAX_PIXELS), **options}
    try:
        return av.open(address, options=dict(options), timeout=timeout)
    except UnicodeDecodeError:  # older versions of PyAV insist on titles in UTF-8
        return av.open(address, options=options, timeout=timeout, metadata_errors="replace")  # type: ignore[call-overload]


def video_stream(container: Any, name: str) -> Any:
    """The container's main video. If there is none to decode, the container is closed."""
    try:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise DiffdetError(f"cannot open {name}, which holds no video that FFmpeg decodes; replace it")
        check_size(name, stream.codec_context.width, stream.codec_context.height)
    except DiffdetError:
        container.close()
        raise
    return stream


def rate_of(stream: Any) -> float:
    return plausible_rate(float(stream.average_rate or stream.guessed_rate or 0))


def samples_of(frame: Any) -> np.ndarray:
    bits = max(component.bits for component in frame.format.components)
    if bits > 8 and frame.format.name.startswith("gray"):
        samples = frame.to_ndarray()
    else:
        samples = frame.to_ndarray(format="rgb48le" if bits > _DISPLAY_BITS else "rgb24")
    return np.rot90(samples, round(frame.rotation / 90))
