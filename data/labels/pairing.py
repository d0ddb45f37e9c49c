"""Pairs images with their label files, and each label file with its reader, in datasets with a file for each image."""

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
from ..sources import list_files
from . import dota, labelme, voc
from .annotation import Annotation, boxes_differ, make_sample, xyxy_differ
from .layout import SPLIT_NAMES
from .sample import Sample, class_key
from .yolo import YoloReader

_COMPANIONS = ("classes", "labelmap", "labels.", "notes", "readme", "license", "licence", *SPLIT_NAMES)
_OBJECT_LINE = re.compile(rb"^[^\w\n]*(\d[\d.]*([eE][-+]?\d+)?[^\w.\r\n]+){4}\d", re.MULTILINE)  # five numbers


class LabelReader(Protocol):
    """Reads the objects in one image's label file. `shape` is the image's (height, width, ...)."""

    def can_read(self, path: Path) -> bool: ...

    def read(self, path: Path, shape: Sequence[int]) -> list[Annotation]: ...


def fold_case(name: str) -> str:
    """Return a file name in the form in which Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def label_files(folder: Path) -> list[Path]:
    """Return the files directly inside `folder` that may hold one image's labels."""
    return [
        path
        for path in list_files(folder, [".txt", ".xml", ".json"])
        if dota.can_read(path) or voc.can_read(path) or labelme.can_read(path)
    ]


def is_companion(path: Path) -> bool:
    """Return whether a text file is a README, a list of classes or the like: it is named so, and has no objects."""
    if path.suffix.lower() != ".txt" or not path.name.lower().startswith(_COMPANIONS):
        return False
    return not _OBJECT_LINE.search(read_bytes(path))


class ImageIndex:
    """Finds the image that a label file or a split's list names, with or without the image's suffix.

    The exact relative path is tried first, then that path in any letter case, and then the file name alone.
    """

    def __init__(self, images: Mapping[Path, Path]) -> None:
        """`images` maps each image to its path relative to the folder of images."""
        self._exact: dict[str, list[Path]] = defaultdict(list)
        self._folded: dict[str, list[Path]] = defaultdict(list)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for image, relative in images.items():
            for form in (relative, relative.with_suffix("")):
                self._exact[form.as_posix()].append(image)
                self._folded[fold_case(form.as_posix())].append(image)
                self._by_name[fold_case(form.name)].append(image)

    def find(self, name: str) -> Path | None:
        """Return the image called `name`, or None. Two images that both fit are an error."""
        matches = self._exact.get(name) or self._folded.get(fold_case(name)) or self._by_name.get(fold_case(name))
        if matches and len(matches) > 1:
            raise DiffdetError(f"{matches[0]} and {matches[1]} share a name, so labels cannot be paired; rename one")
        return matches[0] if matches else None

    def pair(self, labels: Iterable[Path], folder: Path) -> tuple[dict[Path, list[Path]], list[Path]]:
        """Return each image's label files among `labels`, which lie below `folder`, and those without an image."""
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
    """Raise an error if there is any label file without an image."""
    if orphans:
        raise DiffdetError(f"{orphans[0]} has no image; add the image, use --images, or remove the label file")


def _agree(first: Sample, second: Sample, shape: Sequence[int]) -> bool:
    """Return whether two label files give an image the same objects, in the same order."""
    if list(map(class_key, first.names)) != list(map(class_key, second.names)):
        return False
    if first.xyxy is None or second.xyxy is None:  # there are no objects
        return True
    oriented = ~(first.upright | second.upright)
    differ = np.where(oriented, boxes_differ(first.boxes, second.boxes), xyxy_differ(first.xyxy, second.xyxy, shape))
    return not differ.any()


def _read_image(image: Path, readers: Mapping[Path, LabelReader]) -> Sample:
    """Return an image's sample from its label files.

    A converter often leaves a second label file beside the first. They must agree, and the one with more oriented
    boxes, or else with more difficult flags, is used.
    """
    shape = open_image(image).shape
    samples = {path: make_sample(image, shape, reader.read(path, shape)) for path, reader in readers.items()}
    if not samples:
        return Sample.of(image, [])
    best = min(samples, key=lambda path: (samples[path].upright.sum(), -samples[path].difficult.sum()))
    for path, sample in samples.items():
        if path != best and not _agree(samples[best], sample, shape):
            raise DiffdetError(f"{best} and {path} give {image.name} different objects; remove one")
    return samples[best]


def read_pairs(pairs: Mapping[Path, Sequence[Path]], yolo: YoloReader) -> list[Sample]:
    """Return the sample of each image in `pairs`, which gives its label files.

    In a YOLO dataset, an image without a label file has no objects. In any other, it is an error.
    """
    formats: tuple[LabelReader, ...] = (yolo, dota, labelme, voc)
    readers_by_image = {
        image: {path: next(reader for reader in formats if reader.can_read(path)) for path in paths}
        for image, paths in pairs.items()
    }
    uses_yolo = [yolo in readers.values() for readers in readers_by_image.values() if readers]
    if not uses_yolo or not all(uses_yolo):
        for image, readers in readers_by_image.items():
            if not readers:
                raise DiffdetError(f"{image} has no label file; add one, without objects if it shows none")
    samples = [_read_image(image, readers) for image, readers in readers_by_image.items()]
    if any(uses_yolo) and yolo.schema:
        return [replace(sample, class_ids=yolo.schema.names) for sample in samples]
    return samples
