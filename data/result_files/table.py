"""The form in which every reader returns a result file's detections."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DiffdetError
from ..labels.fields import errors_at, parse_numbers

MAX_BYTES = 1 << 30  # of one file; COCO's 5,000 images with 300 detections each take 150 MB
Key = int | str  # an id or number, or a name


@dataclass
class Table:
    """One file's detections, in the file's order."""

    path: Path
    images: Sequence[Key]
    classes: Sequence[Key]
    scores: np.ndarray  # (n,)
    corners: np.ndarray  # (n, 4, 2)
    normalised: bool = False  # the corners are fractions of the image's size, not pixels
    class_ids: Mapping[int, str] = field(default_factory=dict)  # the name of each class number, if the file has them
    sole_class: str | None = None  # the class in a DOTA file's name, which is known even if the file is empty


def number_rows(rows: Sequence[Sequence[Any]], width: int, locate: Callable[[int], str]) -> np.ndarray:
    """Convert rows that hold a score and then coordinates to an array (n, width), and check their values.

    `locate` gives the file and line of a row from its index, for the message.
    """
    try:
        values = np.array(rows, float).reshape(len(rows), width)
        parse_numbers([np.abs(values).max(initial=0)])
    except (OverflowError, TypeError, ValueError):
        for index, row in enumerate(rows):  # slower, but it finds the row
            with errors_at(locate(index)):
                parse_numbers(row)
        raise
    outside = np.flatnonzero((values[:, 0] < 0) | (values[:, 0] > 1))
    if len(outside):
        raise DiffdetError(
            f"{locate(outside[0])}: its score is {values[outside[0], 0]:g}, not from 0 to 1; check the columns' order"
        )
    return values


def upright_corners(xyxy: np.ndarray) -> np.ndarray:
    """Convert left, top, right and bottom (n, 4) to corners (n, 4, 2)."""
    return xyxy[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
