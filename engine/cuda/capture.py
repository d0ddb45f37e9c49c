"""Work that is captured once as CUDA graphs, and replayed from then on."""

import logging
import threading
from collections.abc import Callable, Iterator

from ...errors import first_line
from .device import CudaGraph, Device

log = logging.getLogger(__name__)


class _Thread(threading.local):
    deferred: list[Callable[[], None]] | None = None  # a list while this thread captures


_THREAD = _Thread()


def outside_capture(release: Callable[[], None]) -> None:
    """Free something now, or when this thread's capture has ended.

    Python may collect a dropped detector at any moment, and freeing device memory would break a capture.
    """
    if _THREAD.deferred is None:
        release()
    else:
        _THREAD.deferred.append(release)


class Recording:
    """`work` enqueues one part of itself between yields. Each part becomes a graph.

    It must read and write the same addresses every time. Work that cannot be captured still runs, launch by launch.
    """

    def __init__(self, device: Device, work: Callable[[], Iterator[None]]) -> None:
        parts = sum(1 for _ in work())  # lets the libraries choose kernels and allocate, which a capture forbids
        device.synchronize()
        self._graphs: list[CudaGraph] | None = None
        deferred: list[Callable[[], None]] = []
        _THREAD.deferred = deferred
        try:
            remaining = work()
            self._graphs = [device.capture(remaining.__next__) for _ in range(parts)]
        except Exception as error:  # the same work has just run, so whatever fails now is the capture
            log.warning("running without CUDA graphs, which is slower, since a capture failed: %s", first_line(error))
        finally:
            _THREAD.deferred = None
            for release in deferred:
                release()

    def play(self, work: Callable[[], Iterator[None]]) -> Iterator[None]:
        """Enqueue one part for each `next`. `work` is what was recorded; holding it would make a reference cycle."""
        if self._graphs is None:
            yield from work()
            return
        for graph in self._graphs:
            graph.replay()
            yield
