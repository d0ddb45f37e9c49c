"""Follow objects from frame to frame, with BoT-SORT from the library `trackers`."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from ..errors import require
from ..geometry.boxes import to_xyxy
from .results import NO_ID, Detections

_RATE = 30.0  # the library's unit of time is a frame at this rate
_KEPT_SECONDS = 1.0  # an object that is not seen keeps its id for this long
# The seconds between two frames are clamped to this range, or a slow detector would lose every track at every frame.
_SHORTEST_GAP, _LONGEST_GAP = 1e-3, 0.2
_MARGIN = 0.3  # boxes grow by this fraction of their sides, so that a small, fast object still overlaps its last box
_MOTION_SIDE = 320  # the camera's motion is measured on a copy of about this many pixels a side


@dataclass
class _Track:
    """One object's last angle in radians, and the sum of its scores for each class."""

    angle: float
    votes: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def name(self) -> str:
        return max(self.votes, key=self.votes.__getitem__)


class Tracker:
    """Gives each object in one video a stable id, allowing for the camera's motion.

    Objects are matched by position alone, so one whose class flickers keeps its id. Pass the tracker to
    `Detector.watch`, or call `update` with each frame.

    Raises:
        DiffdetError: if the extra `track` is not installed.
    """

    def __init__(self) -> None:
        require("tracking", "track")
        import supervision
        import trackers

        self._supervision, self._trackers = supervision, trackers
        self._matcher: trackers.BoTSORTTracker | None = None  # created at the first frame, whose size it needs
        self._tracks: dict[int, _Track] = {}
        self._ended_counts: Counter[str] = Counter()
        self._clock = 0.0
        self._last_time: float | None = None

    @property
    def counts(self) -> dict[str, int]:
        """The number of distinct objects so far by class, most first. An object has its best-scoring class."""
        return dict((self._ended_counts + Counter(track.name for track in self._tracks.values())).most_common())

    def update(self, detections: Detections, pixels: np.ndarray, time: float | None = None) -> Detections:
        """Match the next frame's detections to the objects seen so far.

        Args:
            detections: the detections in that frame.
            pixels: the frame as 8-bit RGB (h, w, 3), from which the camera's motion is measured.
            time: the frame's time in seconds. By default, frames are taken to be 1/30 s apart.

        Returns:
            The same detections with their `ids`. An object that appears after the first frame has the id -1 until it is
                seen twice in a row. Along a track the angle is continuous, so it may leave [-pi/2, pi/2).
        """
        ids = self._match(detections, pixels, time)
        boxes = detections.boxes.copy()
        for index in np.flatnonzero(ids != NO_ID):
            angle = float(boxes[index, 4])
            track = self._tracks.setdefault(int(ids[index]), _Track(angle))
            # A box looks the same after half a turn, so take the equivalent angle nearest to the last one.
            track.angle = angle + math.pi * round((track.angle - angle) / math.pi)
            track.votes[detections.classes[detections.labels[index]]] += float(detections.scores[index])
            boxes[index, 4] = track.angle
        assert self._matcher is not None
        alive = {track.tracker_id for track in self._matcher.tracks}
        for ended in self._tracks.keys() - alive:
            self._ended_counts[self._tracks.pop(ended).name] += 1
        return replace(detections, boxes=boxes, ids=ids)

    def _match(self, detections: Detections, pixels: np.ndarray, time: float | None) -> np.ndarray:
        """Advance the library's tracker by one frame, and return each detection's id (n,)."""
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
        # No scores are passed: the detector has applied its threshold, and the library's thresholds suit other models.
        upright = self._supervision.Detections(to_xyxy(detections.boxes), data={"index": np.arange(len(detections))})
        # The library expects BGR, but only converts it to grey.
        matched = self._matcher.update(upright, np.ascontiguousarray(pixels), self._clock)
        ids = np.full(len(detections), NO_ID, np.int64)
        if len(matched) and matched.tracker_id is not None:
            ids[np.asarray(matched.data["index"])] = matched.tracker_id
        return ids
