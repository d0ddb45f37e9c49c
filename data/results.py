"""The results of a detector: one detection, all detections in an image, and the result of a video's frame."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from ..errors import require
from ..geometry.boxes import corners, to_xyxy

if TYPE_CHECKING:
    import supervision

    from .video import Frame

NO_ID = -1


def _rounded(values: np.ndarray) -> list[Any]:
    return np.round(values.astype(float), 5).tolist()


class Detection(NamedTuple):
    """One detected object, from indexing or iterating over `Detections`.

    Attributes:
        box: (5,) float32: cx, cy, w, h in pixels and the angle in radians, as in `Detections.boxes`.
        score: the confidence, from 0 to 1.
        label: the index of its class in `Detections.classes`.
        name: the name of its class.
        id: its id from a `Tracker`, or -1 if it has none.
    """

    box: np.ndarray
    score: float
    label: int
    name: str
    id: int = NO_ID

    @property
    def corners(self) -> np.ndarray:
        """The box's corners (4, 2), as x and y in pixels, clockwise on screen."""
        return corners(self.box)


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects detected in one image, in pixels of the original image, with the highest score first.

    Indexing with a mask, a slice or a list of indices returns `Detections`. Indexing with a number, and iterating, give
    a `Detection`.

    Attributes:
        boxes: (n, 5) float32: cx, cy, w, h and the angle in radians, clockwise, in [-pi/2, pi/2); w >= h.
        scores: (n,) float32, descending.
        labels: (n,) indices into `classes`.
        classes: the names of all the model's classes.
        ids: (n,) each object's id from a `Tracker`, or -1 while it has none. It is None without a tracker.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    ids: np.ndarray | None = None

    @classmethod
    def none(cls, classes: tuple[str, ...]) -> "Detections":
        """Return the result of an image without objects."""
        return cls(np.zeros((0, 5), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64), classes)

    def __len__(self) -> int:
        return len(self.scores)

    @overload
    def __getitem__(self, which: int | np.integer) -> Detection: ...  # type: ignore[overload-overlap]

    @overload
    def __getitem__(self, which: slice | np.ndarray | Sequence[int]) -> "Detections": ...

    def __getitem__(self, which: int | np.integer | slice | np.ndarray | Sequence[int]) -> "Detection | Detections":
        if isinstance(which, int | np.integer):
            label = int(self.labels[which])
            track_id = NO_ID if self.ids is None else int(self.ids[which])
            return Detection(self.boxes[which], float(self.scores[which]), label, self.classes[label], track_id)
        indices = np.arange(len(self))[which]
        if indices.ndim != 1:
            raise IndexError("choose detections by a number, a slice, or a mask or list with one axis")
        ids = None if self.ids is None else self.ids[indices]
        return Detections(self.boxes[indices], self.scores[indices], self.labels[indices], self.classes, ids)

    def __iter__(self) -> Iterator[Detection]:
        return (self[index] for index in range(len(self)))

    @property
    def corners(self) -> np.ndarray:
        """The boxes' corners (n, 4, 2), as x and y in pixels, clockwise on screen."""
        return corners(self.boxes)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[label] for label in self.labels]

    def to_records(self) -> list[dict[str, Any]]:
        """Convert the detections to plain Python values, ready for JSON.

        Returns:
            A dictionary for each detection, with "class", "score", "box" and "corners", rounded to five decimals.
                Tracked detections also have "id", which is None while the object has none.
        """
        rows = zip(self.names, _rounded(self.scores), _rounded(self.boxes), _rounded(self.corners), strict=True)
        records = [{"class": name, "score": score, "box": box, "corners": points} for name, score, box, points in rows]
        if self.ids is not None:
            for record, track_id in zip(records, self.ids.tolist(), strict=True):
                record["id"] = None if track_id == NO_ID else track_id
        return records

    def above(self, score: float) -> "Detections":
        """Filter the detections by score.

        Args:
            score: the lowest score to keep.

        Returns:
            The detections that score at least `score`, in the same order.
        """
        return self[self.scores >= score]

    def to_supervision(self) -> "supervision.Detections":
        """Convert the detections for the library `supervision`.

        Returns:
            A `supervision.Detections` with the enclosing upright boxes. The oriented corners are in `data["xyxyxyxy"]`,
                where its annotators expect them.

        Raises:
            DiffdetError: if the extra `supervision` is not installed.
        """
        require("to_supervision", "supervision")
        import supervision

        data: dict[str, Any] = {"xyxyxyxy": self.corners, "class_name": np.array(self.names, str)}
        return supervision.Detections(
            to_xyxy(self.boxes), confidence=self.scores, class_id=self.labels, tracker_id=self.ids, data=data
        )


class FrameResult(NamedTuple):
    """The result of one frame of a video, from `Detector.watch`.

    Attributes:
        frame: the frame, with its number, time and pixels.
        detections: the objects detected in it.
        steps: the number of DDIM steps that it took.
        late: whether it missed its deadline.
    """

    frame: "Frame"
    detections: Detections
    steps: int
    late: bool = False
