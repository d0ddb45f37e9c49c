"""What a detector finds in one image."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import require
from ..geometry.boxes import corners, hulls


@dataclass(frozen=True, eq=False)
class Detections:
    """Detections in pixels of the original image, best first."""

    boxes: np.ndarray
    """(n, 5) float32: cx, cy, w, h and the angle in radians, clockwise, in [-pi/2, pi/2); w >= h."""
    scores: np.ndarray
    """(n,) float32, descending."""
    labels: np.ndarray
    """(n,) indices into `classes`."""
    classes: tuple[str, ...]

    @classmethod
    def none(cls, classes: tuple[str, ...]) -> "Detections":
        return cls(np.zeros((0, 5), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64), classes)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def corners(self) -> np.ndarray:
        """(n, 4, 2), clockwise on screen."""
        return corners(self.boxes)

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    def to_records(self) -> list[dict[str, Any]]:
        """One JSON-ready dictionary per detection."""
        numbers = (np.round(x.astype(float), 5).tolist() for x in (self.scores, self.boxes, self.corners))
        rows = zip(self.names, *numbers, strict=True)
        return [dict(zip(("class", "score", "box", "corners"), row, strict=True)) for row in rows]

    def above(self, score: float) -> "Detections":
        """Those that score at least this."""
        kept = self.scores >= score
        return Detections(self.boxes[kept], self.scores[kept], self.labels[kept], self.classes)

    def to_supervision(self) -> Any:
        """A `supervision.Detections`, with the oriented corners where its annotators look for them."""
        require("to_supervision", "supervision")
        import supervision

        data: dict[str, Any] = {"xyxyxyxy": self.corners, "class_name": np.array(self.names, str)}
        return supervision.Detections(hulls(self.boxes), confidence=self.scores, class_id=self.labels, data=data)
