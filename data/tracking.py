"""Following objects from frame to frame, with BoT-SORT from the library `trackers`."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import require
from ..geometry.boxes import to_xyxy
from .results import NO_ID, Detections

_RATE = 30.0  # the library's unit of time is a frame at this rate
_KEPT_SECONDS = 1.0  # for which an object that is not seen keeps its id
_LONGEST_GAP = 0.2  # seconds; a longer one counts as this, or a slow detector would lose every track at every frame
_SHORTEST_GAP = 1e-3
_MARGIN = 0.3  # of a box's sides, added round it, so that a small object that moves fast still overlaps itself
_MOTION_SIDE = 320  # the camera's motion is measured on a copy of about this size


@dataclass
class _Track:
    angle: float
    votes: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def name(self) -> str:
        return max(self.votes, key=self.votes.__getitem__)


class Tracker:
    """Gives each object in one video a stable id. It allows for the camera's own motion.

    Objects are matched by place alone, so one whose class flickers keeps its id.
    """

    def __init__(self) -> None:
        require("tracking", "track")
        import supervision
        import trackers

        self._supervision, self._trackers = supervision, trackers
        self._matcher: Any = None
        self._tracks: dict[int, _Track] = {}
        self._ended: Counter[str] = Counter()
        self._clock = 0.0
        self._last_time: float | None = None

    @property
    def counts(self) -> dict[str, int]:
        """The distinct objects so far, most first. Each counts for the class that scored most along its track."""
        return dict((self._ended + Counter(track.name for track in self._tracks.values())).most_common())

    def update(self, found: Detections, pixels: np.ndarray, time: float | None = None) -> Detections:
        """The next frame's detections with their `ids`. `pixels` is that RGB frame, and `time` is in seconds.

        An object that appears after the first frame has the id -1 until it is seen twice in a row. Along a track the
        angle is continuous, so it may leave [-pi/2, pi/2).
        """
        ids = self._match(found, pixels, time)
        boxes = found.boxes.copy()
        for index in np.flatnonzero(ids != NO_ID):
            angle = float(boxes[index, 4])
            track = self._tracks.setdefault(int(ids[index]), _Track(angle))
            track.angle = angle + math.pi * round((track.angle - angle) / math.pi)
            track.votes[found.classes[found.labels[index]]] += float(found.scores[index])
            boxes[index, 4] = track.angle
        alive = {own.tracker_id for own in self._matcher.tracks}
        for ended in self._tracks.keys() - alive:
            self._ended[self._tracks.pop(ended).name] += 1
        return replace(found, boxes=boxes, ids=ids)

    def _match(self, found: Detections, pixels: np.ndarray, time: float | None) -> np.ndarray:
        if self._matcher is None:
            self._matcher = self._trackers.BoTSORTTracker(
                lost_track_buffer=round(_KEPT_SECONDS * _RATE),
                frame_rate=_RATE,
                cmc_downscale=max(1, round(max(pixels.shape[:2]) / _MOTION_SIDE)),
                iou=self._trackers.BIoU(_MARGIN),
            )
        gap = 1 / _RATE if time is None or self._last_time is None else time - self._last_time
        self._clock += min(max(gap, _SHORTEST_GAP), _LONGEST_GAP)
        self._last_time = time
        # No scores are passed: the detector's threshold has chosen already, and the library's own suit other models.
        plain = self._supervision.Detections(to_xyxy(found.boxes), data={"index": np.arange(len(found))})
        # The library expects BGR, but only makes grey of it.
        matched = self._matcher.update(plain, np.ascontiguousarray(pixels), self._clock)
        ids = np.full(len(found), NO_ID, np.int64)
        if len(matched):
            ids[matched.data["index"]] = matched.tracker_id
        return ids
