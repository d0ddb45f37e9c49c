"""Datasets in DOTA's layout: `images/` beside `labelTxt/`, paired by stem."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import DiffdetError
from ..geometry import from_corners
from .images import list_images, open_image

MAX_LABEL_BYTES = 64 << 20
_LINE = "x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]"
_NUMBER = re.compile(r"[-+]?\.?\d")
_DIFFICULTY = {"0": False, "1": True, "2": True, "false": False, "true": True}


@dataclass(frozen=True)
class Sample:
    """One image and its labelled objects."""

    image: Path
    boxes: np.ndarray  # (n, 5)
    names: tuple[str, ...]  # (n,), in lower case
    difficult: np.ndarray  # (n,) bool

    def labels(self, classes: tuple[str, ...]) -> np.ndarray:
        """Each object's index in `classes`, whatever the letter case, or -1."""
        index = {name.lower(): i for i, name in enumerate(classes)}
        return np.array([index.get(name, -1) for name in self.names], np.int64)


def _parse_object(fields: list[str]) -> tuple[list[float], str, bool]:
    if len(fields) not in (9, 10):
        raise ValueError(f"it has {len(fields)} fields")
    coordinates = [float(field) for field in fields[:8]]
    if not all(map(math.isfinite, coordinates)):
        raise ValueError("a coordinate is not finite")
    if re.fullmatch(r"-?\d*\.\d+", fields[8]):
        raise ValueError(f"the class is the number {fields[8]}")
    flag = fields[9].lower().removesuffix(".0") if len(fields) == 10 else "0"
    if flag not in _DIFFICULTY:
        raise ValueError(f"difficult is {fields[9]!r}, not 0, 1 or 2")
    return coordinates, fields[8].lower(), _DIFFICULTY[flag]


def read_labels(path: Path, image: Path) -> Sample:
    """Read one label file. Lines of words before the first object are its header."""
    if path.stat().st_size > MAX_LABEL_BYTES:
        raise DiffdetError(f"{path} is over {MAX_LABEL_BYTES >> 20} MB; check that it is a label file")
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise DiffdetError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    objects: list[tuple[list[float], str, bool]] = []
    for number, line in enumerate(lines, 1):
        fields = re.findall(r'[^\s,;"]+', line)
        if not fields or fields[0].startswith("#"):
            continue
        numbers = sum(bool(_NUMBER.match(field)) for field in fields)
        if not objects and numbers < 4 and not _NUMBER.match(fields[0]) and line.replace("\t", " ").isprintable():
            continue
        try:
            objects.append(_parse_object(fields))
        except ValueError as error:
            raise DiffdetError(f"{path}, line {number}: {error}; write it as '{_LINE}'") from None
    coordinates, names, difficult = zip(*objects, strict=True) if objects else ((), (), ())
    return Sample(image, from_corners(coordinates), names, np.array(difficult, bool))


def _by_stem(paths: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if (twin := found.setdefault(path.stem, path)) != path:
            raise DiffdetError(f"{twin} and {path} share a name, so labels cannot be paired; rename one")
    return found


def read_dataset(folder: Path) -> list[Sample]:
    """Read every label and check every image's header, so that faults show before any long work."""
    if not folder.is_dir():
        raise DiffdetError(f"the dataset {folder} is not a folder; check the path")
    children = {child.name.lower(): child for child in folder.iterdir() if child.is_dir()}
    if not {"images", "labeltxt"} <= children.keys():
        raise DiffdetError(f"{folder} is not a dataset; name a folder that holds images/ and labelTxt/")
    images = _by_stem(list_images(children["images"]))
    texts = sorted(children["labeltxt"].glob("[!.]*.[tT][xX][tT]"))
    labels = _by_stem(texts)
    if not images:
        raise DiffdetError(f"{children['images']} holds no images; check the path")
    if unlabelled := sorted(images.keys() - labels.keys()):
        raise DiffdetError(f"{images[unlabelled[0]]} has no label file; add one, empty if it shows no objects")
    if orphans := sorted(labels.keys() - images.keys()):
        raise DiffdetError(f"{labels[orphans[0]]} has no image; add the image or remove the labels")
    for path in images.values():
        with open_image(path):
            pass
    return [read_labels(labels[stem], path) for stem, path in images.items()]


def choose_classes(samples: Sequence[Sample], wanted: Sequence[str] | None) -> tuple[str, ...]:
    """The classes to learn: `wanted`, or all that have an object which is not difficult."""
    present = {name for s in samples for name, hard in zip(s.names, s.difficult, strict=True) if not hard}
    if not present:
        raise DiffdetError("the labels hold no objects to learn from; check the label files")
    classes = tuple(dict.fromkeys(name.strip().lower() for name in wanted or sorted(present)))
    if absent := [name for name in classes if name not in present]:
        raise DiffdetError(f"no object is labelled {absent[0]!r}; choose from {', '.join(sorted(present))}")
    return classes
