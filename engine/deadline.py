"""Taking as many DDIM steps as fit into a frame's time."""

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

_REMEMBERED = 9


class Deadline:
    """Detects in the frames of one video, and learns from them what a step costs. Every frame gets one at least."""

    def __init__(self, detector: "Detector", settings: Settings, milliseconds: float) -> None:
        check_between("deadline_ms", milliseconds, 0, math.inf)
        self._detector, self._settings, self._seconds = detector, settings, milliseconds / 1000
        # Later steps' times as shares of the first's, which has the backbone in it: a share holds when the machine's
        # load changes. The zero lets a step be tried twice, as its first run also allocates or captures a graph.
        self._shares = deque([0.0], _REMEMBERED)
        self._tiled_step = 0.0  # seconds for each step of the last frame that was tiled

    def detect(self, image: Image) -> tuple[Detections, int, bool]:
        """The detections, the steps that they took, and whether they came late."""
        end = monotonic() + self._seconds
        found, steps = self._step_by_step(image, end) or self._tiled(image, end)
        return found, steps, monotonic() > end

    def _step_by_step(self, image: Image, end: float) -> tuple[Detections, int] | None:
        """None if the frame must be tiled."""
        last = monotonic()
        for steps, found in enumerate(steps_in_one_pass(self._detector.sampler, image, self._settings), 1):
            now = monotonic()
            if steps == 1:
                first = max(now - last, 1e-9)
            else:
                self._shares.append((now - last) / first)
            if steps == self._settings.steps or now + first * statistics.median_low(self._shares) > end:
                return found, steps
            last = now
        return None

    def _tiled(self, image: Image, end: float) -> tuple[Detections, int]:
        """No tile's features are kept, so the number of steps is chosen beforehand."""
        start, steps = monotonic(), self._settings.steps
        while steps > 1 and start + steps * self._tiled_step > end:
            steps -= 1
        (found,) = self._detector.runner(replace(self._settings, steps=steps)).detect_one(image)
        self._tiled_step = (monotonic() - start) / steps
        return found, steps
