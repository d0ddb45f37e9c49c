"""The ways in which `Detector.watch` takes a video's frames to their results."""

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
    """Finish each frame before reading the next. On a live source, pipelining would delay results by a frame."""
    for frame in frames:
        (detections,) = runner.detect_one(frame.pixels)
        yield FrameResult(frame, detections, runner.variants[0].steps)


def pipelined(runner: TileRunner, frames: "Iterable[Frame]", name: str) -> Iterator[FrameResult]:
    """Decode and upload the next frames while the current ones run. `name` is the video's, for errors."""
    waiting: deque[Frame] = deque()

    def pixels() -> Iterator[np.ndarray]:
        for frame in frames:
            waiting.append(frame)
            yield frame.pixels

    for _, result in runner.detect(pixels()):
        frame = waiting.popleft()
        if isinstance(result, DiffdetError):
            raise DiffdetError(f"{name}, frame {frame.number}: {result}") from result
        yield FrameResult(frame, result[0], runner.variants[0].steps)


def within_deadline(deadline: Deadline, frames: "Iterable[Frame]") -> Iterator[FrameResult]:
    """Give each frame as many steps as the deadline allows."""
    for frame in frames:
        detections, steps, late = deadline.detect(frame.pixels)
        yield FrameResult(frame, detections, steps, late)


def tracked(tracker: "Tracker", results: Iterable[FrameResult]) -> Iterator[FrameResult]:
    """Pass each frame's detections through the tracker, which gives them their ids."""
    for result in results:
        yield result._replace(detections=tracker.update(result.detections, result.frame.pixels, result.frame.time))
