"""Read RTSP, HTTP and UDP streams with PyAV.

FFmpeg's errors quote the whole address with its password, so none of them is chained to ours.
"""

import functools
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import av
from av.container import InputContainer

from ...errors import DiffdetError, plural
from ..addresses import checked_scheme, public_name
from .decoding import frame_rate, frame_samples, open_container, video_stream
from .feed import Capture, Feed, check_size
from .file import RecordedFeed

log = logging.getLogger(__name__)

_OPTIONS = {
    "rtsp": {"protocol_whitelist": "tcp,udp,rtp", "format_whitelist": "rtsp", "rtsp_flags": "prefer_tcp"},
    "http": {"protocol_whitelist": "http,tcp", "max_redirects": "0"},  # PyAV 17's FFmpeg lacks that limit
    "udp": {"protocol_whitelist": "udp", "overrun_nonfatal": "1"},
}
_PROBE_MICROSECONDS = 500_000  # FFmpeg would otherwise listen for 5 seconds before the first frame
_SILENCE_SECONDS = 10.0  # a connection without data for this long counts as lost
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 8.0  # seconds before connecting again; the pause doubles
_STEADY_SECONDS = 10.0  # frames for this long reset the count of attempts


def _connect(address: str) -> InputContainer:
    scheme = checked_scheme(address)
    options = {**_OPTIONS[scheme], "analyzeduration": str(_PROBE_MICROSECONDS)}
    try:
        return open_container(scheme + address[len(scheme) :], options, _SILENCE_SECONDS)
    except av.FFmpegError as error:
        cause = "no answer" if isinstance(error, av.ExitError) else error.strerror
        raise DiffdetError(
            f"cannot open {public_name(address)} ({cause}); check the address and the password, "
            "and name the stream itself, not a playlist or a redirection"
        ) from None


def open_address(address: str, reconnects: int) -> Feed:
    """Open an address as a live stream, or as a recording if it is a file on a web server."""
    container = _connect(address)
    if (container.size or 0) > 0 and container.duration:  # a file on a web server, which waits for its reader
        return RecordedFeed(public_name(address), container)
    return NetworkFeed(address, container, reconnects)


class NetworkFeed:
    """Yields frames as they arrive. It tries to restore a lost connection up to `reconnects` times in a row."""

    frames: int | None = None
    live = True

    def __init__(self, address: str, container: InputContainer, reconnects: int) -> None:
        self._address, self._name, self._reconnects = address, public_name(address), reconnects
        self._stopping = threading.Event()
        self._set_container(container)
        self.rate = frame_rate(self._stream)

    def _set_container(self, container: InputContainer) -> None:
        self._container, self._stream = container, video_stream(container, self._name)
        self._stream.codec_context.thread_type = "SLICE"  # frame threads would each delay the output by a frame

    def _frames_until_lost(self) -> Iterator[Capture]:
        with suppress(av.FFmpegError):
            for packet in self._container.demux(self._stream):
                if self._stopping.is_set():
                    return
                try:
                    frames = packet.decode()
                except av.FFmpegError:  # packets were lost, and decoding recovers at the next key frame
                    continue
                for frame in frames:
                    if not frame.is_corrupt:
                        check_size(self._name, frame.width, frame.height)
                        yield Capture(time.monotonic(), functools.partial(frame_samples, frame))

    def __iter__(self) -> Iterator[Capture]:
        attempts = 0
        while True:
            connected = time.monotonic()
            for capture in self._frames_until_lost():
                if capture.seconds > connected + _STEADY_SECONDS:
                    attempts = 0
                yield capture
            self._container.close()
            attempts = self._reconnect(attempts)
            if self._stopping.is_set():
                return

    def _reconnect(self, attempts: int) -> int:
        """Try to connect again until it succeeds, and return how many attempts have now been made in a row."""
        while not self._stopping.is_set():
            if attempts == self._reconnects:
                raise DiffdetError(
                    f"lost {self._name}, after {plural(attempts, 'attempt')} to reconnect; check the network"
                )
            pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(attempts, 16))
            attempts += 1
            log.warning("lost %s; reconnecting, attempt %d of %d", self._name, attempts, self._reconnects)
            if not self._stopping.wait(pause):
                with suppress(DiffdetError):
                    self._set_container(_connect(self._address))
                    break
        return attempts

    def interrupt(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        self._container.close()
