"""The values that label files of every format hold: numbers, flags, points and boxes."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np

from ...errors import DiffdetError, first_line

_MAX_COORDINATE = 1e7
_BAD_COORDINATE = "a coordinate is not finite, or is far beyond any image"
_DIFFICULTY = {"": False, "0": False, "1": True, "2": True, "false": False, "true": True}
_SHAPE_FIELD = re.compile(r"(^|[^a-z])(angle|theta|ro?b+(nd)?ox|obb|poly|quad|corners|points)|rotat", re.IGNORECASE)


@contextmanager
def naming(place: str, remedy: str = "repair it") -> Iterator[None]:
    """Turn a fault in a file's content into an error that says where it is."""
    try:
        yield
    except KeyError as error:
        raise DiffdetError(f"{place}: the field or id {error} does not exist; {remedy}") from None
    except (AttributeError, IndexError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise DiffdetError(f"{place}: {first_line(error)}; {remedy}") from None


def numbers(fields: Sequence[Any]) -> list[float]:
    values = [float(field) for field in fields]
    if not all(abs(value) < _MAX_COORDINATE for value in values):
        raise ValueError(_BAD_COORDINATE)
    return values


def points(values: Any, least: int = 3) -> np.ndarray:
    """(k, 2), from pairs or from x and y in turn."""
    array = np.array(values, np.float64)
    if array.ndim == 0 or array.size % 2 or array.shape[1:] not in ((), (2,)):
        raise ValueError("its points are not pairs of x and y")
    if array.size < 2 * least:
        raise ValueError(f"it has {array.size // 2} points, where {least} are needed")
    if not np.abs(array).max() < _MAX_COORDINATE:
        raise ValueError(_BAD_COORDINATE)
    return array.reshape(-1, 2)


def mask_outline(mask: np.ndarray, left: float = 0, top: float = 0) -> np.ndarray:
    """Points whose convex hull is that of a mask's pixels, each a unit square."""
    pixels = cv2.findNonZero(np.ascontiguousarray(mask, np.uint8))
    if pixels is None:
        raise ValueError("its mask is empty")
    outermost = cv2.convexHull(pixels).reshape(-1, 1, 2)
    return (outermost + np.array([[0, 0], [1, 0], [1, 1], [0, 1]])).reshape(-1, 2) + np.array([left, top], np.float64)


def turned(edges: Sequence[float], degrees: float) -> list[float]:
    """CVAT's rotated box: the upright one, turned clockwise about its centre."""
    left, top, right, bottom = edges
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, math.radians(degrees)]


def difficulty(flag: object) -> bool:
    key = "" if flag is None else str(flag).strip().lower().removesuffix(".0")
    if key not in _DIFFICULTY:
        raise ValueError(f"difficult is {flag!r}, not 0, 1 or 2")
    return _DIFFICULTY[key]


def class_name(value: object) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("it has no class")
    return str(value).strip()


def refuse_unread_shape(fields: Mapping[str, object]) -> None:
    """For an object that would be read as upright: refuse any other field whose name says that it is not."""
    for name, value in fields.items():
        if _SHAPE_FIELD.search(name) and value and not re.fullmatch(r"-?0*\.?0*|false", str(value).strip().lower()):
            raise ValueError(f"its field {name!r} bears on its shape, in a convention that diffdet does not know")
