"""What a detector finds in one image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from ..errors import require
from ..geometry.boxes import corners, to_xyxy

if TYPE_CHECKING:
    from .video import Frame

NO_ID = -1


class Detection(NamedTuple):
    """One of an image's `Detections`."""

    box: np.ndarray
    score: float
    label: int
    name: str
    id: int = NO_ID

    @property
    def corners(self) -> np.ndarray:
        """(4, 2), clockwise on screen."""
        return corners(self.box)


@dataclass(frozen=True, eq=False)
class Detections:
    """Detections in pixels of the original image, best first.

    A mask, a slice or a list of indices gives `Detections`. A number, and iterating, give a `Detection`.
    """

    boxes: np.ndarray
    """(n, 5) float32: cx, cy, w, h and the angle in radians, clockwise, in [-pi/2, pi/2); w >= h."""
    scores: np.ndarray
    """(n,) float32, descending."""
    labels: np.ndarray
    """(n,) indices into `classes`."""
    classes: tuple[str, ...]
    ids: np.ndarray | None = None
    """(n,) from a `Tracker`: each object's id, or -1 while it has none."""

    @classmethod
    def none(cls, classes: tuple[str, ...]) -> "Detections":
        return cls(np.zeros((0, 5), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64), classes)

    def __len__(self) -> int:
        return len(self.scores)

    @overload
    def __getitem__(self, which: int | np.integer) -> Detection: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, which: slice | np.ndarray | Sequence[int]) -> "Detections": ...

    def __getitem__(self, which: Any) -> "Detection | Detections":
        if isinstance(which, int | np.integer):
            label, track = int(self.labels[which]), NO_ID if self.ids is None else int(self.ids[which])
            return Detection(self.boxes[which], float(self.scores[which]), label, self.classes[label], track)
        chosen = np.arange(len(self))[which]
        if chosen.ndim != 1:
            raise IndexError("choose detections by a number, a slice, or a mask or list with one axis")
        ids = None if self.ids is None else self.ids[chosen]
        return Detections(self.boxes[chosen], self.scores[chosen], self.labels[chosen], self.classes, ids)

    def __iter__(self) -> Iterator[Detection]:
        return (self[index] for index in range(len(self)))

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
        records = [dict(zip(("class", "score", "box", "corners"), row, strict=True)) for row in rows]
        if self.ids is not None:
            for record, track in zip(records, self.ids.tolist(), strict=True):
                record["id"] = None if track == NO_ID else track
        return records

    def above(self, score: float) -> "Detections":
        """Those that score at least this."""
        return self[self.scores >= score]

    def to_supervision(self) -> Any:
        """A `supervision.Detections`, with the oriented corners where its annotators look for them."""
        require("to_supervision", "supervision")
        import supervision

        data: dict[str, Any] = {"xyxyxyxy": self.corners, "class_name": np.array(self.names, str)}
        return supervision.Detections(
            to_xyxy(self.boxes), confidence=self.scores, class_id=self.labels, tracker_id=self.ids, data=data
        )


class FrameResult(NamedTuple):
    """What a detector finds in one frame of a video."""

    frame: "Frame"
    detections: Detections
    steps: int
    """The DDIM steps that it took."""
    late: bool = False
    """Whether it missed its deadline."""
