"""One image's labelled objects, whatever their file's format."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import DiffdetError
from ...geometry.boxes import from_xyxy, le90, to_xyxy


@lru_cache(maxsize=1 << 16)
def class_key(name: str) -> str:
    """What all spellings of a class share: "Small vehicle" and "small_vehicle" are both "small-vehicle"."""
    return re.sub(r"[\s_-]+", "-", unicodedata.normalize("NFKC", name).strip().lower())


class LabelledObject(NamedTuple):
    box: Sequence[float]  # cx, cy, w, h, angle
    name: str
    difficult: bool = False
    area: float | None = None  # of its outline
    upright: bool = False  # the label is only the object's upright hull


@dataclass(frozen=True)
class Sample:
    image: Path
    boxes: np.ndarray  # (n, 5)
    names: tuple[str, ...]  # (n,), in lower case
    difficult: np.ndarray  # (n,) bool
    areas: np.ndarray | None = None  # (n,), where the labels give them; COCO's size classes go by these
    upright: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """(n,) bool: whether the label is only the object's upright hull, which says nothing of its angle.

    An oriented label that happens to lie along the axes is not upright. Left out, every label is oriented.
    """
    exhaustive_classes: frozenset[str] | None = None
    """In LVIS, the `class_key` of each class that has no unlabelled object here. None stands for all classes."""
    xyxy: np.ndarray | None = None
    """(n, 4): each object's left, top, right and bottom. A mask's are tighter than those of its oriented box."""
    image_id: int | str | None = None
    """In a COCO file, the id by which result files refer to this image."""
    class_ids: Mapping[int, str] | None = None
    """In a COCO or YOLO dataset, the class that each number stands for. A dataset's samples share it."""

    def __post_init__(self) -> None:
        if not len(self.upright):
            object.__setattr__(self, "upright", np.zeros(len(self.boxes), bool))

    @classmethod
    def of(cls, image: Path, objects: Sequence[LabelledObject]) -> "Sample":
        boxes = le90(np.array([own.box for own in objects], np.float64).reshape(-1, 5))
        names, areas = tuple(own.name.strip().lower() for own in objects), [own.area for own in objects]
        difficult = np.array([own.difficult for own in objects], bool)
        upright = np.array([own.upright for own in objects], bool)
        return cls(image, boxes, names, difficult, None if None in areas else np.array(areas), upright)

    def as_upright(self) -> "Sample":
        """The objects as an upright model should find them."""
        return replace(self, boxes=from_xyxy(to_xyxy(self.boxes) if self.xyxy is None else self.xyxy))

    def exhaustive(self, classes: Sequence[str]) -> np.ndarray:
        """For each of `classes`, whether all its objects are labelled, so that any other detection is a false alarm."""
        if self.exhaustive_classes is None:
            return np.ones(len(classes), bool)
        return np.array([class_key(name) in self.exhaustive_classes for name in classes], bool)

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Each object's index in `classes`, however it is spelled, or -1."""
        index = {class_key(name): i for i, name in enumerate(classes)}
        own = {name: index.get(class_key(name), -1) for name in set(self.names)}
        return np.array([own[name] for name in self.names], np.int64)


def choose_classes(samples: Sequence[Sample], wanted: Sequence[str] | None) -> tuple[str, ...]:
    """The classes to learn: `wanted`, or all that have an object which is not difficult."""
    names = {name for s in samples for name, hard in zip(s.names, s.difficult, strict=True) if not hard}
    present = {class_key(name): name for name in sorted(names)}
    if not present:
        raise DiffdetError("the labels hold no objects to learn from; check the label files")
    if absent := [name for name in wanted or () if class_key(name) not in present]:
        raise DiffdetError(f"no object is labelled {absent[0]!r}; choose from {', '.join(present.values())}")
    return tuple(dict.fromkeys(present[class_key(name)] for name in wanted or present))
