"""The counts from which `diffdet detect` prints its summaries."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .results import Detections, FrameResult

if TYPE_CHECKING:
    from .tracking import Tracker
    from .video import Video


@dataclass
class RunTotals:
    """What a run has processed. A scene counts as one image, however many tiles it has."""

    images: int = 0
    frames: int = 0
    failures: int = 0
    seconds: float = 0.0
    detections: Counter[str] = field(default_factory=Counter)
    """The number of detections of each class."""

    def add_image(self, detections: Detections) -> None:
        self.images += 1
        self.detections.update(detections.names)

    def add_frame(self, detections: Detections) -> None:
        self.frames += 1
        self.detections.update(detections.names)


@dataclass
class VideoTotals:
    """How one video met its deadline. `video` counts the dropped frames, and `tracker` the distinct objects."""

    video: "Video"
    deadline_ms: float | None
    tracker: "Tracker | None"
    frames: int = 0
    steps: int = 0
    late_frames: int = 0
    late_one_step_frames: int = 0

    def add(self, result: FrameResult) -> None:
        self.frames += 1
        self.steps += result.steps
        if result.late:
            self.late_frames += 1
            if result.steps == 1:
                self.late_one_step_frames += 1
