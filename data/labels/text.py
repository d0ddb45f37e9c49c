"""Label files with one object a line: DOTA's and YOLO's."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...errors import DiffdetError
from ...geometry import from_corners
from ..files import read_text
from .sample import Labelled, difficulty, numbers

T = TypeVar("T")
_NUMBER = re.compile(r"[-+]?\.?\d")
_SHARES = (-0.5, 1.5)  # a YOLO corner may lie a little outside the image


def _parse(path: Path, parse: Callable[[list[str]], T], form: str) -> list[T]:
    """Lines of words before the first object are a header."""
    objects: list[T] = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        fields = re.findall(r'[^\s,;"|]+', line)
        if not fields or fields[0].startswith("#"):
            continue
        numeric = [bool(_NUMBER.match(field)) for field in fields]
        words = sum(numeric) < 4 and not all(numeric[:2]) and line.replace("\t", " ").isprintable()
        if words and not objects:
            continue
        try:
            objects.append(parse(fields))
        except ValueError as error:
            raise DiffdetError(f"{path}, line {number}: {error}; write it as '{form}'") from None
    return objects


def _dota_line(fields: list[str]) -> tuple[list[float], str, bool]:
    if len(fields) not in (9, 10):
        raise ValueError(f"it has {len(fields)} fields")
    if re.fullmatch(r"-?\d*\.\d+", fields[8]):
        raise ValueError(f"the class is the number {fields[8]} (YOLO labels need a YAML file or classes.txt)")
    return numbers(fields[:8]), fields[8], difficulty("".join(fields[9:]))


def read_dota(path: Path) -> list[Labelled]:
    rows = _parse(path, _dota_line, "x1 y1 x2 y2 x3 y3 x4 y4 class [difficult]")
    return [Labelled(box, *row[1:]) for box, row in zip(from_corners([row[0] for row in rows]), rows, strict=True)]


def read_yolo(path: Path, names: Mapping[int, str], shape: tuple[int, ...]) -> list[Labelled]:
    """Corners, or an upright box's centre and size, as shares of an image of `shape`."""

    def parse(fields: list[str]) -> tuple[np.ndarray, str, bool]:
        if len(fields) not in (5, 9):
            raise ValueError(f"it has {len(fields)} fields")
        label, *shares = numbers(fields)
        if label not in names:
            raise ValueError(f"the dataset names no class {fields[0]}")
        if not all(_SHARES[0] <= share <= _SHARES[1] for share in shares):
            raise ValueError("the coordinates are not shares of the image, from 0 to 1")
        points = np.reshape(shares, (-1, 2))
        if len(points) == 2:
            points = points[0] + points[1] * [[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]]
        return points * shape[1::-1], names[int(label)], len(shares) == 4

    rows = _parse(path, parse, "class x1 y1 x2 y2 x3 y3 x4 y4")
    boxes = from_corners([row[0] for row in rows])
    return [Labelled(box, row[1], upright=row[2]) for box, row in zip(boxes, rows, strict=True)]
