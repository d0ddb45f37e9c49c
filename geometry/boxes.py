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


def from_corners(quadrilaterals: ArrayLike) -> np.ndarray:
    """The smallest rectangle (n, 5) round each set of four points (n, 4, 2), in any order."""
    points = np.asarray(quadrilaterals, np.float64).reshape(-1, 4, 2) @ np.array([1, 1j])
    # That rectangle lies along an edge of the hull, which is one of the six pairs of points.
    first, second = np.triu_indices(4, 1)
    angles = np.angle(points[:, second] - points[:, first])  # (n, 6)
    turned = points[:, None] * np.exp(-1j * angles)[..., None]  # (n, 6, 4)
    low = turned.real.min(-1) + 1j * turned.imag.min(-1)
    high = turned.real.max(-1) + 1j * turned.imag.max(-1)
    centres, sides = (low + high) / 2 * np.exp(1j * angles), high - low
    options = np.stack([centres.real, centres.imag, sides.real, sides.imag, angles], -1)
    return le90(options[np.arange(len(points)), (sides.real * sides.imag).argmin(-1)])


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
