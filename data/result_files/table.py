"""Detections as a result file states them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DiffdetError
from ..labels.fields import naming, numbers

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
    normalised: bool = False  # the corners are shares of the image's sides, not pixels
    class_ids: Mapping[int, str] = field(default_factory=dict)  # the names that came with the results' numbers
    sole_class: str | None = None  # that the file is named for, even if it is empty


def number_rows(rows: Sequence[Sequence[Any]], width: int, place: Callable[[int], str]) -> np.ndarray:
    """Convert rows of a score and then coordinates to an array (n, width). `place` names a faulty row by its index."""
    try:
        values = np.array(rows, float).reshape(len(rows), width)
        numbers([np.abs(values).max(initial=0)])
    except (OverflowError, TypeError, ValueError):
        for index, row in enumerate(rows):  # slower, but it finds the row
            with naming(place(index), "correct it"):
                numbers(row)
        raise
    outside = np.flatnonzero((values[:, 0] < 0) | (values[:, 0] > 1))
    if len(outside):
        raise DiffdetError(
            f"{place(outside[0])}: its score is {values[outside[0], 0]:g}, not from 0 to 1; check the columns' order"
        )
    return values


def upright_corners(xyxy: np.ndarray) -> np.ndarray:
    """Convert left, top, right and bottom (n, 4) to corners (n, 4, 2)."""
    return xyxy[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
