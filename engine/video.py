"""From a video's frames to their results."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..data.results import FrameResult
from ..errors import DiffdetError
from .deadline import Deadline
from .tiling import TileRunner

if TYPE_CHECKING:
    from ..data.tracking import Tracker
    from ..data.video import Frame


def one_by_one(runner: TileRunner, frames: "Iterable[Frame]") -> Iterator[FrameResult]:
    """For a live source, where overlapping would hold each result back until the next frame has come."""
    for frame in frames:
        (found,) = runner.detect_one(frame.pixels)
        yield FrameResult(frame, found, runner.variants[0].steps)


def overlapped(runner: TileRunner, frames: "Iterable[Frame]", name: str) -> Iterator[FrameResult]:
    """The next frames are decoded and sent while the last ones run."""
    waiting: deque[Frame] = deque()

    def pixels() -> Iterator[np.ndarray]:
        for frame in frames:
            waiting.append(frame)
            yield frame.pixels

    for _, found in runner.detect(pixels()):
        frame = waiting.popleft()
        if isinstance(found, DiffdetError):
            raise DiffdetError(f"{name}, frame {frame.number}: {found}") from found
        yield FrameResult(frame, found[0], runner.variants[0].steps)


def in_time(deadline: Deadline, frames: "Iterable[Frame]") -> Iterator[FrameResult]:
    for frame in frames:
        yield FrameResult(frame, *deadline.detect(frame.pixels))


def tracked(tracker: "Tracker", results: Iterable[FrameResult]) -> Iterator[FrameResult]:
    for result in results:
        yield result._replace(detections=tracker.update(result.detections, result.frame.pixels, result.frame.time))
