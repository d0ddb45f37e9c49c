"""Draw detections on images, and encode pictures."""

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
    """Return a class's RGB colour. Hues step by the golden ratio, so that neighbouring labels differ clearly."""
    return tuple(int(255 * c) for c in colorsys.hsv_to_rgb((0.33 + 0.382 * label) % 1, 0.8, 1))


def _caption(detection: Detection) -> str:
    if detection.id != NO_ID:
        return f"{detection.name} #{detection.id}"
    return f"{detection.name} " + f"{detection.score:.2f}".lstrip("0")


def draw_outlines(
    canvas: np.ndarray, outlines: np.ndarray, colour: tuple[int, ...], weight: int, smooth: bool = True
) -> None:
    """Draw closed outlines (n, 4, 2) at subpixel positions, `weight` pixels thick. `smooth` antialiases them."""
    points = np.round((outlines - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)  # OpenCV counts from a pixel's centre
    cv2.polylines(canvas, list(points), True, colour, weight, cv2.LINE_AA if smooth else cv2.LINE_8, _SUBPIXEL_BITS)


def annotate(image: Pixels, detections: Detections, limit: int = 8192) -> np.ndarray:
    """Return a copy of an RGB image with captioned boxes and class counts, shrunk to at most `limit` pixels a side."""
    small, factor = overview(image, limit)
    canvas = small.copy() if factor == 1 else small
    zoom = min(2.0, max(1.0, max(canvas.shape[:2]) / 1200))
    thickness = round(zoom)

    def draw_text(text: str, x: float, y: float, label: int) -> None:
        cv2.putText(canvas, text, (int(x), int(y)), _FONT, 0.38 * zoom, _colour(label), thickness, cv2.LINE_AA)

    # The best detection is drawn last, so that it lies on top.
    for outline, detection in zip(detections.corners[::-1] / factor, detections[::-1], strict=True):
        draw_outlines(canvas, outline[None], _colour(detection.label), thickness)
        draw_text(
            _caption(detection), max(outline[:, 0].min(), 0), max(outline[:, 1].min() - 3, 10 * zoom), detection.label
        )
    labels, counts = np.unique(detections.labels, return_counts=True)
    for row, (label, count) in enumerate(zip(labels, counts, strict=True)):
        draw_text(f"{detections.classes[label]}: {count}", 5, canvas.shape[0] - 6 - 14 * zoom * row, label)
    return canvas


def contact_sheet(panels: Mapping[str, np.ndarray]) -> np.ndarray:
    """Arrange RGB images of one size in a grid, each under its title."""
    cells = []
    for title, image in panels.items():
        cell = cv2.copyMakeBorder(image, 28, 4, 4, 4, cv2.BORDER_CONSTANT, value=(255, 255, 255))
        cells.append(cv2.putText(cell, title, (6, 20), _FONT, 0.55, (0, 0, 0), 1, cv2.LINE_AA))
    columns = math.ceil(math.sqrt(len(cells)))
    while len(cells) % columns:
        cells.append(np.full_like(cells[0], 255))
    return np.vstack([np.hstack(cells[i : i + columns]) for i in range(0, len(cells), columns)])


def encode_image(image: np.ndarray, suffix: str) -> bytes:
    """Encode an RGB image in the format that the suffix names, such as ".png"."""
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


def write_picture(path: Path, image: np.ndarray) -> None:
    """Write an RGB image atomically, in the format that the path's suffix names."""
    write_bytes(path, encode_image(image, path.suffix))
