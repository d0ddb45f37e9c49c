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
    """Return the key that all spellings of a class share: "Small vehicle" and "small_vehicle" give "small-vehicle"."""
    return re.sub(r"[\s_-]+", "-", unicodedata.normalize("NFKC", name).strip().lower())


class LabelledObject(NamedTuple):
    """One object, for building a `Sample` with `Sample.of`."""

    box: Sequence[float]  # cx, cy, w, h, angle
    name: str
    difficult: bool = False
    area: float | None = None  # of its outline
    upright: bool = False  # the label is only an upright box round the object


@dataclass(frozen=True)
class Sample:
    """One image and its n labelled objects. Coordinates are in pixels."""

    image: Path
    boxes: np.ndarray  # (n, 5): cx, cy, w, h, angle
    names: tuple[str, ...]  # (n,), in lower case
    difficult: np.ndarray  # (n,) bool
    areas: np.ndarray | None = None  # (n,), where the labels give them; COCO's size classes go by these
    upright: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """(n,) bool: whether the label is only an upright box round the object, which says nothing of its angle.

    An oriented label that happens to lie along the axes is not upright. By default every label is oriented.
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
        """Return the sample of an image with these objects."""
        boxes = le90(np.array([item.box for item in objects], np.float64).reshape(-1, 5))
        names = tuple(item.name.strip().lower() for item in objects)
        areas = [item.area for item in objects]
        difficult = np.array([item.difficult for item in objects], bool)
        upright = np.array([item.upright for item in objects], bool)
        return cls(image, boxes, names, difficult, None if None in areas else np.array(areas), upright)

    def as_upright(self) -> "Sample":
        """Return this sample with each box replaced by the object's upright box, for an upright model."""
        return replace(self, boxes=from_xyxy(to_xyxy(self.boxes) if self.xyxy is None else self.xyxy))

    def exhaustive(self, classes: Sequence[str]) -> np.ndarray:
        """Return, for each of `classes`, whether all its objects in this image are labelled.

        Only then is a detection that matches no object a false alarm.
        """
        if self.exhaustive_classes is None:
            return np.ones(len(classes), bool)
        return np.array([class_key(name) in self.exhaustive_classes for name in classes], bool)

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Return the index (n,) of each object's class in `classes`, in any spelling, or -1 if it is not there."""
        index = {class_key(name): i for i, name in enumerate(classes)}
        label_of = {name: index.get(class_key(name), -1) for name in set(self.names)}
        return np.array([label_of[name] for name in self.names], np.int64)


def choose_classes(samples: Sequence[Sample], wanted: Sequence[str] | None) -> tuple[str, ...]:
    """Return the classes to learn: `wanted`, or else all that have an object which is not difficult."""
    names = {
        name
        for sample in samples
        for name, difficult in zip(sample.names, sample.difficult, strict=True)
        if not difficult
    }
    present = {class_key(name): name for name in sorted(names)}
    if not present:
        raise DiffdetError("the labels hold no objects to learn from; check the label files")
    for name in wanted or ():
        if class_key(name) not in present:
            raise DiffdetError(f"no object is labelled {name!r}; choose from {', '.join(present.values())}")
    return tuple(dict.fromkeys(present[class_key(name)] for name in wanted or present))
