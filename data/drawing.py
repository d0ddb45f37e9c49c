"""Pictures of detections."""

import colorsys
import math
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from ..errors import DiffdetError
from .files import write_bytes
from .results import Detections

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_SUBPIXEL_BITS = 4


def _colour(label: int) -> tuple[int, ...]:
    return tuple(int(255 * c) for c in colorsys.hsv_to_rgb((0.33 + 0.382 * label) % 1, 0.8, 1))


def annotate(image: np.ndarray, found: Detections) -> np.ndarray:
    """A copy of an RGB image with each box and its score, and a key to the colours."""
    canvas = image.copy()
    zoom = max(1.0, max(image.shape[:2]) / 1200)
    weight = round(zoom)

    def text(words: str, x: float, y: float, label: int) -> None:
        cv2.putText(canvas, words, (int(x), int(y)), _FONT, 0.38 * zoom, _colour(label), weight, cv2.LINE_AA)

    for outline, score, label in zip(found.corners[::-1], found.scores[::-1], found.labels[::-1], strict=True):
        points = np.round((outline - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
        cv2.polylines(canvas, [points], True, _colour(label), weight, cv2.LINE_AA, _SUBPIXEL_BITS)
        text(f"{score:.2f}".lstrip("0"), outline[:, 0].min(), max(outline[:, 1].min() - 3, 10 * zoom), label)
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


def write_picture(path: Path, image: np.ndarray) -> None:
    """Write an RGB image in the format that the suffix names."""
    done, encoded = cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    if not done:
        raise DiffdetError(f"cannot encode {path}, which is {image.shape[1]} x {image.shape[0]}; use --format json")
    write_bytes(path, encoded.tobytes())
