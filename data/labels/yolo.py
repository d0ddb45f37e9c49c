"""YOLO's label files: a class number, then an upright box, four corners or a polygon, in shares of the image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DiffdetError
from ..sources import absolute, listing
from ..yaml_files import read_yaml
from . import dota
from .annotation import Annotation
from .fields import naming, numbers
from .names import read_class_names
from .text import CLASS_COLUMN, Row, rows

YAML = (".yaml", ".yml")

NAME_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
SHARES = (-0.5, 1.5)  # a corner may lie a little outside the image
CENTRE_COLUMNS = r" (c?x|x_?c\w*|cent\w+x) (c?y|y_?c\w*|cent\w+y) w(idth)? h(eight)?"
_HEADER = re.compile(rf"{CLASS_COLUMN}({CENTRE_COLUMNS}|( x\d+ y\d+)+)")
_REMEDY = "write it as 'class cx cy w h' or 'class x1 y1 x2 y2 x3 y3 ...', or start it with # if it is a comment"


@dataclass(frozen=True)
class Legend:
    """What a dataset says of its label files' columns."""

    names: dict[int, str]
    keypoint_columns: int = 0  # after the box, in a pose dataset


def read_settings(path: Path) -> dict[str, Any]:
    """The entries of a YAML file that have a value."""
    content = read_yaml(path, as_text=True)
    if not isinstance(content, dict):
        return {}
    return {key.lower(): value for key, value in content.items() if value not in ("", "~", "null", [])}


def descriptions(folder: Path) -> list[Path]:
    """The YAML files in a folder that name classes."""
    return [path for path in listing(folder, YAML) if "names" in read_settings(path)]


def read_legend(path: Path) -> Legend:
    if path.suffix.lower() not in YAML:
        return Legend(dict(enumerate(read_class_names(path))))
    settings = read_settings(path)
    listed = settings.get("names")
    if isinstance(listed, list):
        listed = dict(enumerate(listed))
    pairs = list(listed.items()) if isinstance(listed, dict) else []
    if not pairs or not all(str(label).isdecimal() and isinstance(name, str) and name.strip() for label, name in pairs):
        raise DiffdetError(f"{path} does not give each class a number and a name; write 'names: [a, b]'")
    with naming(str(path), "correct it"):
        names = {int(label): name.strip() for label, name in pairs}
        if int(settings.get("nc", len(names))) != len(names):
            raise ValueError(f"nc is {settings['nc']}, but it names {len(names)} classes")
        keypoints, columns = map(int, settings.get("kpt_shape", (0, 0)))
    return Legend(names, keypoints * columns)


def legend_near(labels: Path, levels_up: int = 2) -> Legend | None:
    """Find the class names in a folder of label files, or in the folders above it."""
    for folder in (absolute(labels), *absolute(labels).parents[:levels_up]):
        lists = [path for path in listing(folder, [".txt", ".names", ".labels"]) if path.name.lower() in NAME_LISTS]
        found = descriptions(folder) or lists
        legends = [read_legend(path) for path in found]
        if any(other != legends[0] for other in legends):
            raise DiffdetError(
                f"{' and '.join(map(str, found))} name different classes; give one YAML file as the dataset"
            )
        if legends:
            return legends[0]
    return None


def _annotation(row: Row, legend: Legend, shape: Sequence[int]) -> Annotation:
    label, *shares = numbers(row.fields)
    if legend.keypoint_columns and len(shares) == 4 + legend.keypoint_columns:
        shares = shares[:4]
    if len(shares) < 4 or len(shares) % 2:
        raise ValueError(f"it has {len(row.fields)} fields")
    if label not in legend.names:
        raise ValueError(f"the dataset names no class {row.fields[0]}")
    if min(shares) < SHARES[0] or max(shares) > SHARES[1]:
        raise ValueError("the coordinates are not shares of the image, from 0 to 1")
    name, pixels = legend.names[int(label)], np.reshape(shares, (-1, 2)) * shape[1::-1]
    if len(pixels) > 2:
        return Annotation(row.place, name, outline=pixels)
    (x, y), (w, h) = pixels.tolist()
    return Annotation(row.place, name, hull=[x - w / 2, y - h / 2, x + w / 2, y + h / 2])


class Yolo:
    """The reader of one folder's label files. Without a `legend`, it looks for one near them."""

    def __init__(self, folder: Path, legend: Legend | None = None) -> None:
        self._folder, self._given = folder, legend

    @cached_property
    def legend(self) -> Legend | None:
        return self._given or legend_near(self._folder)

    def owns(self, path: Path) -> bool:
        if path.suffix.lower() != ".txt" or any(part.lower().startswith(dota.FOLDERS) for part in path.parts[-3:-1]):
            return False
        return not dota.starts_with_object(path) and self.legend is not None

    def read(self, path: Path, shape: Sequence[int]) -> list[Annotation]:
        assert self.legend is not None
        annotations = []
        for row in rows(path, _HEADER):
            with naming(row.place, _REMEDY):
                annotations.append(_annotation(row, self.legend, shape))
        return annotations
