"""Datasets with a label file for each image: which file goes with which image, and which reader with which file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from ...errors import DiffdetError
from ..files import read_bytes
from ..images import open_image
from ..sources import listing
from . import dota, labelme, voc
from .annotation import Annotation, boxes_differ, edges_differ, make_sample
from .layout import SPLIT_NAMES
from .sample import Sample, class_key
from .yolo import Yolo

_COMPANIONS = ("classes", "labelmap", "labels.", "notes", "readme", "license", "licence", *SPLIT_NAMES)
_OBJECT_LINE = re.compile(rb"^[^\w\n]*(\d[\d.]*([eE][-+]?\d+)?[^\w.\r\n]+){4}\d", re.MULTILINE)  # five numbers


class LabelReader(Protocol):
    def owns(self, path: Path) -> bool: ...

    def read(self, path: Path, shape: Sequence[int]) -> list[Annotation]: ...


def fold(name: str) -> str:
    """A file name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def label_files(folder: Path) -> list[Path]:
    """The files directly inside `folder` that may hold one image's labels."""
    return [
        path
        for path in listing(folder, [".txt", ".xml", ".json"])
        if dota.owns(path) or voc.owns(path) or labelme.owns(path)
    ]


def is_companion(path: Path) -> bool:
    """Whether a text file is a README, a list of classes or the like: it is named so, and holds no objects."""
    if path.suffix.lower() != ".txt" or not path.name.lower().startswith(_COMPANIONS):
        return False
    return not _OBJECT_LINE.search(read_bytes(path))


class ImageIndex:
    """Finds an image by its path below its folder, with or without its suffix, or else by its name alone."""

    def __init__(self, images: Mapping[Path, Path]) -> None:
        """`images` gives each image's path below its folder."""
        self._exact: dict[str, list[Path]] = defaultdict(list)
        self._folded: dict[str, list[Path]] = defaultdict(list)
        self._bare: dict[str, list[Path]] = defaultdict(list)
        for image, below in images.items():
            for form in (below, below.with_suffix("")):
                self._exact[form.as_posix()].append(image)
                self._folded[fold(form.as_posix())].append(image)
                self._bare[fold(form.name)].append(image)

    def find(self, name: str) -> Path | None:
        found = self._exact.get(name) or self._folded.get(fold(name)) or self._bare.get(fold(name))
        if found and len(found) > 1:
            raise DiffdetError(f"{found[0]} and {found[1]} share a name, so labels cannot be paired; rename one")
        return found[0] if found else None

    def pair(self, labels: Iterable[Path], folder: Path) -> tuple[dict[Path, list[Path]], list[Path]]:
        """Each image's label files among `labels`, which lie below `folder`, and the label files without an image."""
        paired: dict[Path, list[Path]] = defaultdict(list)
        orphans = []
        for path in labels:
            image = self.find(path.relative_to(folder).with_suffix("").as_posix())
            if image:
                paired[image].append(path)
            elif not is_companion(path):
                orphans.append(path)
        return paired, orphans


def refuse_orphans(orphans: Sequence[Path]) -> None:
    if orphans:
        raise DiffdetError(f"{orphans[0]} has no image; add the image, use --images, or remove the label file")


def _agree(first: Sample, second: Sample, shape: Sequence[int]) -> bool:
    if list(map(class_key, first.names)) != list(map(class_key, second.names)):
        return False
    if first.xyxy is None or second.xyxy is None:  # there are no objects
        return True
    oriented = ~(first.upright | second.upright)
    differ = np.where(oriented, boxes_differ(first.boxes, second.boxes), edges_differ(first.xyxy, second.xyxy, shape))
    return not differ.any()


def _read_image(image: Path, readers: Mapping[Path, LabelReader]) -> Sample:
    """A converter leaves a second label file beside the first. They must agree, and the one that says more is used."""
    shape = open_image(image).shape
    samples = {path: make_sample(image, shape, reader.read(path, shape)) for path, reader in readers.items()}
    if not samples:
        return Sample.of(image, [])
    best = min(samples, key=lambda path: (samples[path].upright.sum(), -samples[path].difficult.sum()))
    for path, sample in samples.items():
        if path != best and not _agree(samples[best], sample, shape):
            raise DiffdetError(f"{best} and {path} give {image.name} different objects; remove one")
    return samples[best]


def read_pairs(pairs: Mapping[Path, Sequence[Path]], yolo: Yolo) -> list[Sample]:
    """The samples of images with their label files. Only in YOLO does an image without one show no objects."""
    formats: tuple[LabelReader, ...] = (yolo, dota, labelme, voc)
    readers = {
        image: {path: next(reader for reader in formats if reader.owns(path)) for path in paths}
        for image, paths in pairs.items()
    }
    labelled = [own for own in readers.values() if own]
    if not labelled or not all(yolo in own.values() for own in labelled):
        for image, own in readers.items():
            if not own:
                raise DiffdetError(f"{image} has no label file; add one, without objects if it shows none")
    samples = [_read_image(image, own) for image, own in readers.items()]
    if any(yolo in own.values() for own in labelled) and yolo.legend:
        return [replace(sample, class_ids=yolo.legend.names) for sample in samples]
    return samples
