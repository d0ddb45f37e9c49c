"""Choose which of a feed's frames to use: every n-th of a recording, and the newest of a live source."""

import itertools
import threading
from collections.abc import Iterator

from .feed import Capture, Feed

_CLOSING_SECONDS = 2.0  # `close` waits this long; a reader that is stuck on a silent network closes its feed later


class EveryFrame:
    """Yields every `stride`-th frame with its number."""

    dropped = 0

    def __init__(self, feed: Feed, stride: int) -> None:
        self._feed, self._stride = feed, stride

    def __iter__(self) -> Iterator[tuple[int, Capture]]:
        return itertools.islice(enumerate(self._feed), 0, None, self._stride)

    def close(self) -> None:
        self._feed.close()


class NewestFrame:
    """Yields the newest frame with its number, once that is at least `stride` more than the last one yielded.

    A thread reads all the time and keeps only one frame, so no queue can build up in the driver or the network.
    """

    def __init__(self, feed: Feed, stride: int) -> None:
        self._feed, self._stride = feed, stride
        self.dropped = 0
        self._changed = threading.Condition()
        self._newest: tuple[int, Capture] | None = None
        self._error: BaseException | None = None
        self._ended = False
        self._reader = threading.Thread(target=self._read, name="diffdet video", daemon=True)
        self._reader.start()

    def _read(self) -> None:
        try:
            for newest in enumerate(self._feed):
                with self._changed:
                    self._newest = newest
                    self._changed.notify()
        except BaseException as error:  # raised again in the caller's thread
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify()
            self._feed.close()  # in this thread, since no library allows closing while another thread reads

    def _wait_for(self, number: int) -> tuple[int, Capture] | None:
        """Wait for a frame with at least this number, and return the newest. Return None if the feed ends first."""
        with self._changed:
            while self._newest is None or self._newest[0] < number:
                if self._ended:
                    return None
                self._changed.wait()
            return self._newest

    def __iter__(self) -> Iterator[tuple[int, Capture]]:
        due = 0
        while newest := self._wait_for(due):
            number, capture = newest
            self.dropped += number - due
            due = number + self._stride
            yield number, capture
        if self._error:
            raise self._error

    def close(self) -> None:
        self._feed.interrupt()
        if self._reader is not threading.current_thread():  # the garbage collector may call this in any thread
            self._reader.join(_CLOSING_SECONDS)
