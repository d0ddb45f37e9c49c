"""Pictures of detections."""

import colorsys
import math
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from .files import write_bytes
from .results import NO_ID, Detection, Detections
from .scenes import Pixels, overview

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_SUBPIXEL_BITS = 4


def _colour(label: int) -> tuple[int, ...]:
    return tuple(int(255 * c) for c in colorsys.hsv_to_rgb((0.33 + 0.382 * label) % 1, 0.8, 1))


def _caption(one: Detection) -> str:
    if one.id != NO_ID:
        return f"{one.name} #{one.id}"
    return f"{one.name} " + f"{one.score:.2f}".lstrip("0")


def annotate(image: Pixels, found: Detections, limit: int = 8192) -> np.ndarray:
    """A copy of an RGB image, shrunk to at most `limit` a side, with captioned boxes and a count of each class."""
    small, factor = overview(image, limit)
    canvas = small.copy() if factor == 1 else small
    zoom = min(2.0, max(1.0, max(canvas.shape[:2]) / 1200))
    weight = round(zoom)

    def text(words: str, x: float, y: float, label: int) -> None:
        cv2.putText(canvas, words, (int(x), int(y)), _FONT, 0.38 * zoom, _colour(label), weight, cv2.LINE_AA)

    for outline, one in zip(found.corners[::-1] / factor, found[::-1], strict=True):
        points = np.round((outline - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.polylines(canvas, [points], True, _colour(one.label), weight, cv2.LINE_AA, _SUBPIXEL_BITS)
        text(_caption(one), max(outline[:, 0].min(), 0), max(outline[:, 1].min() - 3, 10 * zoom), one.label)
    for row, (label, count) in enumerate(zip(*np.unique(found.labels, return_counts=True), strict=True)):
        text(f"{found.classes[label]}: {count}", 5, canvas.shape[0] - 6 - 14 * zoom * row, label)
    return canvas


def contact_sheet(panels: Mapping[str, np.ndarray]) -> np.ndarray:
    """Images of one size in a grid, each under its title."""
    tiles = []
    for title, image in panels.items():
        tile = cv2.copyMakeBorder(image, 28, 4, 4, 4, cv2.BORDER_CONSTANT, value=(255, 255, 255))
        tiles.append(cv2.putText(tile, title, (6, 20), _FONT, 0.55, (0, 0, 0), 1, cv2.LINE_AA))
    across = math.ceil(math.sqrt(len(tiles)))
    tiles += [np.full_like(tiles[0], 255)] * (-len(tiles) % across)
    return np.vstack([np.hstack(tiles[i : i + across]) for i in range(0, len(tiles), across)])


def encode(image: np.ndarray, suffix: str) -> bytes:
    """An RGB image in the format that the suffix names."""
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


def write_picture(path: Path, image: np.ndarray) -> None:
    write_bytes(path, encode(image, path.suffix))
