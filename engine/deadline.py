"""Takes as many DDIM steps as fit into the time that a frame is allowed."""

import math
import statistics
from collections import deque
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from ..data.results import Detections
from ..errors import check_between
from .settings import Settings
from .tiling import Image, steps_in_one_pass

if TYPE_CHECKING:
    from .detector import Detector

_STEPS_REMEMBERED = 9


class Deadline:
    """Detects in the frames of one video, and learns from them what a step costs. Each frame gets a step at least."""

    def __init__(self, detector: "Detector", settings: Settings, milliseconds: float) -> None:
        check_between("deadline_ms", milliseconds, 0, math.inf)
        self._detector, self._settings, self._seconds = detector, settings, milliseconds / 1000
        # The time of each recent later step, divided by that of its frame's first step, which includes the backbone.
        # A ratio stays true when the machine's load changes. The initial zero lets a later step be tried twice,
        # because its first run is slow: it also allocates memory or captures a CUDA graph.
        self._step_ratios = deque([0.0], _STEPS_REMEMBERED)
        self._tiled_step_seconds = 0.0  # per step, in the last frame that was tiled

    def detect(self, image: Image) -> tuple[Detections, int, bool]:
        """Return the detections, the number of steps taken, and whether the deadline was missed."""
        end = monotonic() + self._seconds
        detections, steps = self._step_by_step(image, end) or self._tiled(image, end)
        return detections, steps, monotonic() > end

    def _step_by_step(self, image: Image, end: float) -> tuple[Detections, int] | None:
        """Take steps until the next would finish after the time `end`. Return None if the frame must be tiled."""
        step_start = monotonic()
        for steps, detections in enumerate(steps_in_one_pass(self._detector.sampler, image, self._settings), 1):
            now = monotonic()
            if steps == 1:
                first_step_seconds = max(now - step_start, 1e-9)
            else:
                self._step_ratios.append((now - step_start) / first_step_seconds)
            next_step_seconds = first_step_seconds * statistics.median_low(self._step_ratios)
            if steps == self._settings.steps or now + next_step_seconds > end:
                return detections, steps
            step_start = now
        return None

    def _tiled(self, image: Image, end: float) -> tuple[Detections, int]:
        """Choose the number of steps beforehand, since no tile's features are kept for a further step."""
        start, steps = monotonic(), self._settings.steps
        while steps > 1 and start + steps * self._tiled_step_seconds > end:
            steps -= 1
        (detections,) = self._detector.runner(replace(self._settings, steps=steps)).detect_one(image)
        self._tiled_step_seconds = (monotonic() - start) / steps
        return detections, steps
