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
    """Rewrite boxes so that w >= h and the angle is in [-pi/2, pi/2). The rectangles stay the same.

    Args:
        boxes: (..., 5) as (cx, cy, w, h, angle in radians), in a NumPy array or a PyTorch tensor.

    Returns:
        The boxes (..., 5), of the same type.
    """
    xp = namespace(boxes)
    cx, cy, w, h, angle = columns(boxes)
    angle = xp.where(w < h, angle + math.pi / 2, angle)
    angle = angle - math.pi * xp.floor(angle / math.pi + 0.5)
    # Rounding can leave the angle just outside the range, and -pi/2 in float32 lies below the true value.
    angle = xp.clip(angle, -1.5707962, 1.5707962)
    return xp.stack([cx, cy, xp.maximum(w, h), xp.minimum(w, h), angle], -1)


def corners(boxes: Array) -> Array:
    """Convert boxes to their four corners.

    Args:
        boxes: (..., 5) as (cx, cy, w, h, angle in radians), in a NumPy array or a PyTorch tensor.

    Returns:
        The corners (..., 4, 2) as (x, y), clockwise on screen.
    """
    xp = namespace(boxes)
    _, _, w, h, angle = columns(boxes)
    cos, sin = xp.cos(angle), xp.sin(angle)
    u = xp.stack([w * cos, w * sin], -1) / 2
    v = xp.stack([-h * sin, h * cos], -1) / 2
    return boxes[..., None, :2] + xp.stack([-u - v, u - v, u + v, v - u], -2)


def clip_to_image(boxes: Array, rule: str, width: float, height: float) -> Array:
    """Clip boxes (..., 5) to the image by a manifest's rule.

    The rule "corners" clips the corners of upright boxes, "fields" clips cx, cy, w and h separately, and "none" leaves
    the boxes as they are.
    """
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
    """Return the smallest box (n, 5) round each set of points (n, k, 2), trying only its `angles` (n, m)."""
    # Points are complex numbers here, so that a rotation is one product.
    rotated = (points @ np.array([1, 1j]))[:, None] * np.exp(-1j * angles)[..., None]  # (n, m, k)
    low = rotated.real.min(-1) + 1j * rotated.imag.min(-1)
    high = rotated.real.max(-1) + 1j * rotated.imag.max(-1)
    centres, sides = (low + high) / 2 * np.exp(1j * angles), high - low
    candidates = np.stack([centres.real, centres.imag, sides.real, sides.imag, angles], -1)
    return le90(candidates[np.arange(len(points)), (sides.real * sides.imag).argmin(-1)])


def from_corners(quadrilaterals: ArrayLike) -> np.ndarray:
    """Fit the smallest oriented box round each set of four points.

    Args:
        quadrilaterals: (n, 4, 2) as (x, y). The four points may be in any order.

    Returns:
        The boxes (n, 5) in float64, in the form of `le90`.

    Raises:
        ValueError: the values cannot be grouped into sets of four points.
    """
    points = np.asarray(quadrilaterals, np.float64).reshape(-1, 4, 2)
    # That rectangle lies along an edge of the convex hull, which is one of the six pairs of points.
    first, second = np.triu_indices(4, 1)
    edges = points[:, second] - points[:, first]
    return min_area_box(points, np.arctan2(edges[..., 1], edges[..., 0]))


def to_xyxy(boxes: np.ndarray) -> np.ndarray:
    """Return the upright rectangle round each box (n, 5), as (n, 4): left, top, right, bottom."""
    outlines = corners(boxes)
    return np.hstack([outlines.min(1), outlines.max(1)])


def from_xyxy(xyxy: np.ndarray) -> np.ndarray:
    """Convert upright rectangles (n, 4) to boxes (n, 5) with the angle 0."""
    return np.column_stack([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2], np.zeros(len(xyxy))])


def transform(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply an affine map (2, 3) to boxes (n, 5).

    The result is exact for rotations, flips and uniform scales. Under shear a box keeps its centre, its area and its w
    side.
    """
    linear = matrix[:, :2]
    along = np.stack([np.cos(boxes[:, 4]), np.sin(boxes[:, 4])], -1) @ linear.T
    stretch = np.hypot(along[:, 0], along[:, 1])
    area = abs(linear[0, 0] * linear[1, 1] - linear[0, 1] * linear[1, 0])
    sides = boxes[:, 2:4] * np.stack([stretch, area / stretch], -1)
    angle = np.arctan2(along[:, 1], along[:, 0])
    return le90(np.column_stack([boxes[:, :2] @ linear.T + matrix[:, 2], sides, angle]))
