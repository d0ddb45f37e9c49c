"""Conversions between oriented boxes and polygons."""

import math

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Array, columns, namespace


def as_boxes(boxes: ArrayLike) -> np.ndarray:
    """Check that `boxes` is (n, 5) and return it in float64."""
    array = np.asarray(boxes, np.float64)
    if array.shape == (0,):
        return array.reshape(0, 5)
    if array.ndim != 2 or array.shape[1] != 5:
        raise ValueError(f"boxes must have the shape (n, 5), not {array.shape}")
    return array


def le90(boxes: Array) -> Array:
    """The same rectangles (..., 5), written with w >= h and the angle in [-pi/2, pi/2)."""
    xp = namespace(boxes)
    cx, cy, w, h, angle = columns(boxes)
    angle = xp.where(w < h, angle + math.pi / 2, angle)
    angle = angle - math.pi * xp.floor(angle / math.pi + 0.5)
    # Rounding can leave the angle a hair outside, and float32's own -pi/2 lies below the true one.
    angle = xp.clip(angle, -1.5707962, 1.5707962)
    return xp.stack([cx, cy, xp.maximum(w, h), xp.minimum(w, h), angle], -1)


def corners(boxes: Array) -> Array:
    """Boxes (..., 5) to their corners (..., 4, 2), clockwise on screen."""
    xp = namespace(boxes)
    _, _, w, h, angle = columns(boxes)
    cos, sin = xp.cos(angle), xp.sin(angle)
    u = xp.stack([w * cos, w * sin], -1) / 2
    v = xp.stack([-h * sin, h * cos], -1) / 2
    return boxes[..., None, :2] + xp.stack([-u - v, u - v, u + v, v - u], -2)


def clip_to_image(boxes: Array, rule: str, width: float, height: float) -> Array:
    """Boxes (..., 5) under a manifest's rule: "none", the "corners" of upright boxes, or the "fields" one by one."""
    if rule == "none":
        return boxes
    xp = namespace(boxes)
    cx, cy, w, h, angle = columns(boxes)
    if rule == "fields":
        clipped = [xp.clip(cx, 0, width), xp.clip(cy, 0, height), xp.clip(w, 0, width), xp.clip(h, 0, height)]
        return xp.stack([*clipped, angle], -1)
    left, right = xp.clip(cx - w / 2, 0, width), xp.clip(cx + w / 2, 0, width)
    top, bottom = xp.clip(cy - h / 2, 0, height), xp.clip(cy + h / 2, 0, height)
    return xp.stack([(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, angle], -1)


def min_area_box(points: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The smallest rectangle (n, 5) round each set of points (n, k, 2), among those at its `angles` (n, m)."""
    turned = (points @ np.array([1, 1j]))[:, None] * np.exp(-1j * angles)[..., None]  # (n, m, k)
    low = turned.real.min(-1) + 1j * turned.imag.min(-1)
    high = turned.real.max(-1) + 1j * turned.imag.max(-1)
    centres, sides = (low + high) / 2 * np.exp(1j * angles), high - low
    options = np.stack([centres.real, centres.imag, sides.real, sides.imag, angles], -1)
    return le90(options[np.arange(len(points)), (sides.real * sides.imag).argmin(-1)])


def from_corners(quadrilaterals: ArrayLike) -> np.ndarray:
    """The smallest rectangle (n, 5) round each set of four points (n, 4, 2), in any order."""
    points = np.asarray(quadrilaterals, np.float64).reshape(-1, 4, 2)
    # That rectangle lies along an edge of the hull, which is one of the six pairs of points.
    first, second = np.triu_indices(4, 1)
    edges = points[:, second] - points[:, first]
    return min_area_box(points, np.arctan2(edges[..., 1], edges[..., 0]))


def to_xyxy(boxes: np.ndarray) -> np.ndarray:
    """The upright rectangle round each box (n, 5), as (n, 4): left, top, right, bottom."""
    outlines = corners(boxes)
    return np.hstack([outlines.min(1), outlines.max(1)])


def from_xyxy(edges: np.ndarray) -> np.ndarray:
    """Upright rectangles (n, 4) as boxes (n, 5) at the angle 0."""
    return np.column_stack([(edges[:, :2] + edges[:, 2:]) / 2, edges[:, 2:] - edges[:, :2], np.zeros(len(edges))])


def transform(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Boxes (n, 5) under an affine map (2, 3).

    Exact for turns, flips and uniform scales. Under shear a box keeps its centre, its area and
    its w side.
    """
    linear = matrix[:, :2]
    along = np.stack([np.cos(boxes[:, 4]), np.sin(boxes[:, 4])], -1) @ linear.T
    stretch = np.hypot(along[:, 0], along[:, 1])
    area = abs(linear[0, 0] * linear[1, 1] - linear[0, 1] * linear[1, 0])
    sides = boxes[:, 2:4] * np.stack([stretch, area / stretch], -1)
    angle = np.arctan2(along[:, 1], along[:, 0])
    return le90(np.column_stack([boxes[:, :2] @ linear.T + matrix[:, 2], sides, angle]))
