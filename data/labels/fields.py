"""Parses the values that label files of every format hold: numbers, flags, points and boxes.

The parsers raise ValueError, which `errors_at` turns into a message with the file and the line or object.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np

from ...errors import DiffdetError, first_line

BBOX_XYXY, BBOX_XYWH, BBOX_XYWHA = 0, 1, 4  # Detectron2's values of bbox_mode

_MAX_COORDINATE = 1e7
_BAD_COORDINATE = "a coordinate is not finite, or is far beyond any image"
_DIFFICULTY = {"": False, "0": False, "1": True, "2": True, "false": False, "true": True}
_SHAPE_FIELD = re.compile(r"(^|[^a-z])(angle|theta|ro?b+(nd)?ox|obb|poly|quad|corners|points)|rotat", re.IGNORECASE)


class UnsupportedContentError(ValueError):
    """The file may be valid, but it uses a convention that diffdet does not read."""


@contextmanager
def errors_at(location: str, remedy: str = "correct it") -> Iterator[None]:
    """Turn an error from parsing a file's content into a DiffdetError that starts with `location`."""
    try:
        yield
    except UnsupportedContentError as error:
        raise DiffdetError(f"{location}: {error}; convert the file to a format that diffdet reads") from None
    except KeyError as error:
        raise DiffdetError(f"{location}: the field or id {error} does not exist; {remedy}") from None
    except (AttributeError, IndexError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise DiffdetError(f"{location}: {first_line(error)}; {remedy}") from None


def parse_numbers(fields: Sequence[Any]) -> list[float]:
    """Convert the fields to floats, and refuse any that is not finite or is too large to be a coordinate."""
    values = [float(field) for field in fields]
    if not all(abs(value) < _MAX_COORDINATE for value in values):
        raise ValueError(_BAD_COORDINATE)
    return values


def parse_points(values: Sequence[Any], min_count: int = 3) -> np.ndarray:
    """Return at least `min_count` points (k, 2), from (x, y) pairs or from a flat list of x and y in turn."""
    array = np.array(values, np.float64)
    if array.ndim == 0 or array.size % 2 or array.shape[1:] not in ((), (2,)):
        raise ValueError("its points are not pairs of x and y")
    if array.size < 2 * min_count:
        raise ValueError(f"it has {array.size // 2} points, where {min_count} are needed")
    if not np.abs(array).max() < _MAX_COORDINATE:
        raise ValueError(_BAD_COORDINATE)
    return array.reshape(-1, 2)


def mask_outline(mask: np.ndarray, left: float = 0, top: float = 0) -> np.ndarray:
    """Return points (k, 2) whose convex hull encloses a mask's pixels, each taken as a unit square.

    `left` and `top` are the position of the mask in the image.
    """
    pixels = cv2.findNonZero(np.ascontiguousarray(mask, np.uint8))
    if pixels is None:
        raise ValueError("its mask is empty")
    outermost = cv2.convexHull(pixels).reshape(-1, 1, 2)
    return (outermost + np.array([[0, 0], [1, 0], [1, 1], [0, 1]])).reshape(-1, 2) + np.array([left, top], np.float64)


def rotated_box(xyxy: Sequence[float], degrees: float) -> list[float]:
    """Return (cx, cy, w, h, angle) for an upright box that is turned clockwise about its centre, as in CVAT."""
    left, top, right, bottom = xyxy
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, math.radians(degrees)]


def parse_difficult(flag: object) -> bool:
    """Return whether a flag marks its object as difficult. DOTA writes 2 for an object that a crop has cut."""
    key = "" if flag is None else str(flag).strip().lower().removesuffix(".0")
    if key not in _DIFFICULTY:
        raise ValueError(f"difficult is {flag!r}, not 0, 1 or 2")
    return _DIFFICULTY[key]


def parse_class_name(value: object) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("it has no class")
    return str(value).strip()


def refuse_unknown_shape_fields(fields: Mapping[str, object]) -> None:
    """Refuse an object that would be read as upright, if another of its fields seems to give an angle or an outline."""
    for name, value in fields.items():
        if not _SHAPE_FIELD.search(name) or not value:
            continue
        is_zero = re.fullmatch(r"-?0*\.?0*|false", str(value).strip().lower())
        if not is_zero:
            raise UnsupportedContentError(f"its field {name!r} affects its shape, in an unknown convention")
