"""Captures GPU work as CUDA graphs once, and replays it from then on."""

import logging
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias

from ...errors import first_line
from .device import CudaGraph, Device

log = logging.getLogger(__name__)

Work: TypeAlias = Callable[[], Iterator[None]]
"""A generator function that enqueues GPU work, and yields after each part that is to be one CUDA graph."""


class _CaptureState(threading.local):
    deferred_releases: list[Callable[[], None]] | None = None  # None unless this thread is capturing


_CAPTURE = _CaptureState()


def outside_capture(release: Callable[[], None]) -> None:
    """Call `release` now or, if this thread is capturing, when the capture has ended.

    Python may collect a dropped detector at any moment, and freeing device memory would break a capture.
    """
    if _CAPTURE.deferred_releases is None:
        release()
    else:
        _CAPTURE.deferred_releases.append(release)


class CapturedWork:
    """One CUDA graph for each part of `work`, which must read and write the same addresses every time.

    If the capture fails, a warning says why, and `replay` runs the work launch by launch.
    """

    def __init__(self, device: Device, work: Work) -> None:
        # The warm-up run lets the libraries choose kernels and allocate memory, which a capture forbids.
        part_count = sum(1 for _ in work())
        device.synchronize()
        self._graphs: list[CudaGraph] | None = None
        deferred_releases: list[Callable[[], None]] = []
        _CAPTURE.deferred_releases = deferred_releases
        try:
            parts = work()
            self._graphs = [device.capture(lambda: next(parts)) for _ in range(part_count)]
        except Exception as error:  # the same work has just run, so only the capture can have failed
            log.warning("running without CUDA graphs, which is slower, since a capture failed: %s", first_line(error))
        finally:
            _CAPTURE.deferred_releases = None
            for release in deferred_releases:
                release()

    def replay(self, work: Work) -> Iterator[None]:
        """Enqueue one part for each call of `next`.

        `work` must be what was captured. It is passed again because storing it would make a reference cycle.
        """
        if self._graphs is None:
            yield from work()
            return
        for graph in self._graphs:
            graph.replay()
            yield
