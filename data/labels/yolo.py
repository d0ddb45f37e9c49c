"""Reads YOLO's label files: a class number, then a box, four corners or a polygon, as fractions of the image's size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DiffdetError, plural
from ..sources import absolute, list_files
from ..yaml_files import read_yaml
from . import dota
from .annotation import Annotation
from .fields import errors_at, parse_numbers
from .names import read_class_names
from .text import CLASS_COLUMN, Row, read_rows

YAML = (".yaml", ".yml")

NAME_LISTS = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
NORMALISED_RANGE = (-0.5, 1.5)  # a corner may lie a little outside the image
CENTRE_COLUMNS = r" (c?x|x_?c\w*|cent\w+x) (c?y|y_?c\w*|cent\w+y) w(idth)? h(eight)?"
_HEADER = re.compile(rf"{CLASS_COLUMN}({CENTRE_COLUMNS}|( x\d+ y\d+)+)")
_REMEDY = "write it as 'class cx cy w h' or 'class x1 y1 x2 y2 x3 y3 ...', or start it with # if it is a comment"


@dataclass(frozen=True)
class LabelSchema:
    """The meaning of a YOLO dataset's columns: the name of each class number, and any keypoints."""

    names: dict[int, str]
    keypoint_columns: int = 0  # after the box, in a pose dataset


def read_settings(path: Path) -> dict[str, Any]:
    """Return the entries of a YAML file that have a value, with their keys in lower case."""
    content = read_yaml(path, as_text=True)
    if not isinstance(content, dict):
        return {}
    return {key.lower(): value for key, value in content.items() if value not in ("", "~", "null", [])}


def dataset_yaml_files(folder: Path) -> list[Path]:
    """Return the YAML files in a folder that name classes."""
    return [path for path in list_files(folder, YAML) if "names" in read_settings(path)]


def read_schema(path: Path) -> LabelSchema:
    """Read the class names from a dataset's YAML file, or from a list of names."""
    if path.suffix.lower() not in YAML:
        return LabelSchema(dict(enumerate(read_class_names(path))))
    settings = read_settings(path)
    listed = settings.get("names")
    if isinstance(listed, list):
        listed = dict(enumerate(listed))
    pairs = list(listed.items()) if isinstance(listed, dict) else []
    if not pairs or not all(str(label).isdecimal() and isinstance(name, str) and name.strip() for label, name in pairs):
        raise DiffdetError(f"{path} does not give each class a number and a name; write 'names: [a, b]'")
    with errors_at(str(path)):
        names = {int(label): name.strip() for label, name in pairs}
        if int(settings.get("nc", len(names))) != len(names):
            raise ValueError(f"nc is {settings['nc']}, but it names {len(names)} classes")
        keypoints, columns = map(int, settings.get("kpt_shape", (0, 0)))
    return LabelSchema(names, keypoints * columns)


def schema_near(labels: Path, levels_up: int = 2) -> LabelSchema | None:
    """Read the class names from a folder of label files or the folders above it. Return None if there are none."""
    for folder in (absolute(labels), *absolute(labels).parents[:levels_up]):
        name_lists = [
            path for path in list_files(folder, [".txt", ".names", ".labels"]) if path.name.lower() in NAME_LISTS
        ]
        files = dataset_yaml_files(folder) or name_lists
        schemas = [read_schema(path) for path in files]
        if any(other != schemas[0] for other in schemas):
            raise DiffdetError(
                f"{' and '.join(map(str, files))} name different classes; give one YAML file as the dataset"
            )
        if schemas:
            return schemas[0]
    return None


def _annotation(row: Row, schema: LabelSchema, shape: Sequence[int]) -> Annotation:
    label, *coordinates = parse_numbers(row.fields)
    if schema.keypoint_columns and len(coordinates) == 4 + schema.keypoint_columns:
        coordinates = coordinates[:4]
    if len(coordinates) < 4 or len(coordinates) % 2:
        raise ValueError(f"it has {plural(len(row.fields), 'field')}")
    if label not in schema.names:
        raise ValueError(f"the dataset names no class {row.fields[0]}")
    if min(coordinates) < NORMALISED_RANGE[0] or max(coordinates) > NORMALISED_RANGE[1]:
        raise ValueError("the coordinates are not fractions of the image's size, from 0 to 1")
    name = schema.names[int(label)]
    height, width = shape[:2]
    pixels = np.reshape(coordinates, (-1, 2)) * (width, height)
    if len(pixels) > 2:
        return Annotation(row.location, name, outline=pixels)
    (x, y), (w, h) = pixels.tolist()
    return Annotation(row.location, name, xyxy=[x - w / 2, y - h / 2, x + w / 2, y + h / 2])


class YoloReader:
    """Reads the label files of one folder. Without a `schema`, it searches for the class names near them."""

    def __init__(self, folder: Path, schema: LabelSchema | None = None) -> None:
        self._folder, self._given = folder, schema

    @cached_property
    def schema(self) -> LabelSchema | None:
        return self._given or schema_near(self._folder)

    def can_read(self, path: Path) -> bool:
        """Return whether this is a text file that is not DOTA's, by its folder or its content, and has class names."""
        if path.suffix.lower() != ".txt" or any(part.lower().startswith(dota.FOLDERS) for part in path.parts[-3:-1]):
            return False
        return not dota.starts_with_object(path) and self.schema is not None

    def read(self, path: Path, shape: Sequence[int]) -> list[Annotation]:
        assert self.schema is not None
        annotations = []
        for row in read_rows(path, _HEADER):
            with errors_at(row.location, _REMEDY):
                annotations.append(_annotation(row, self.schema, shape))
        return annotations
