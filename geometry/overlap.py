"""Exact intersection over union of oriented boxes.

Clamping a closed curve into a rectangle leaves a curve that encloses exactly their intersection.
So, in one box's frame, the area is the integral of clamp(x) d clamp(y) along the other's four
edges. No vertices are collected or sorted: the result is continuous where edges coincide, and
differentiable for training.
"""

import numpy as np
from numpy.typing import ArrayLike

from .arrays import Array, columns, namespace
from .boxes import as_boxes, corners, to_xyxy

_TINY = 1e-9
_PAIRS_AT_ONCE = 1 << 18


def intersection(a: Array, b: Array) -> Array:
    """Return the area (...) that boxes a and b share, pair by pair. Both have the same shape (..., 5)."""
    xp = namespace(a)
    dx, dy = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    cos, sin = xp.cos(b[..., 4]), xp.sin(b[..., 4])
    relative = [dx * cos + dy * sin, dy * cos - dx * sin, a[..., 2], a[..., 3], a[..., 4] - b[..., 4]]
    x0, y0 = columns(corners(xp.stack(relative, -1)))  # (..., 4)
    x1, y1 = xp.roll(x0, -1, -1), xp.roll(y0, -1, -1)
    half_w, half_h = b[..., 2:3] / 2, b[..., 3:4] / 2

    # The part of each edge that lies between b's top and bottom.
    top, bottom = xp.clip(y0, -half_h, half_h), xp.clip(y1, -half_h, half_h)
    rise = xp.where(abs(y1 - y0) > _TINY, y1 - y0, 1.0)
    start = x0 + (x1 - x0) * xp.clip((top - y0) / rise, 0, 1)
    end = x0 + (x1 - x0) * xp.clip((bottom - y0) / rise, 0, 1)

    # Along it, clamp(x) stays at `first`, then runs straight to `last`, then stays there.
    first, last = xp.clip(start, -half_w, half_w), xp.clip(end, -half_w, half_w)
    run = xp.where(abs(end - start) > _TINY, end - start, 1.0)
    middle = (xp.clip((first - start) / run, 0, 1) + xp.clip((last - start) / run, 0, 1)) / 2
    return ((last + (first - last) * middle) * (bottom - top)).sum(-1)


def paired_iou(a: Array, b: Array) -> Array:
    """Return the IoU (...) of boxes a and b (..., 5), pair by pair. A box without area overlaps nothing."""
    xp = namespace(a)
    area_a, area_b = a[..., 2] * a[..., 3], b[..., 2] * b[..., 3]
    shared = xp.minimum(xp.clip(intersection(a, b), 0, None), xp.minimum(area_a, area_b))
    union = area_a + area_b - shared
    return shared / xp.where(union > 0, union, 1.0)


def _half_extents(boxes: Array) -> tuple[Array, Array]:
    """Return half the width and half the height of the upright rectangle round each box (..., 5)."""
    xp = namespace(boxes)
    _, _, w, h, angle = columns(boxes)
    cos, sin = abs(xp.cos(angle)), abs(xp.sin(angle))
    return (w * cos + h * sin) / 2, (w * sin + h * cos) / 2


def may_overlap(a: Array, b: Array) -> Array:
    """Return whether the upright rectangles round boxes (..., n, 5) and (..., m, 5) meet, as (..., n, m)."""
    half_w_a, half_h_a = _half_extents(a)
    half_w_b, half_h_b = _half_extents(b)
    near_x = abs(a[..., :, None, 0] - b[..., None, :, 0]) < half_w_a[..., :, None] + half_w_b[..., None, :]
    near_y = abs(a[..., :, None, 1] - b[..., None, :, 1]) < half_h_a[..., :, None] + half_h_b[..., None, :]
    return near_x & near_y


def may_exceed(boxes: Array, threshold: float) -> Array:
    """Return a mask (..., n, n) that marks at least every pair of boxes (..., n, 5) whose IoU exceeds `threshold`.

    Each box is replaced by the rectangle round it along the other box's axes, which bounds their intersection. Unlike
    upright rectangles, this separates ships that are moored side by side.
    """
    xp = namespace(boxes)
    cx, cy, w, h, angle = columns(boxes)
    fields = cx, cy, w / 2, h / 2, xp.cos(angle), xp.sin(angle), w * h
    x_a, y_a, half_w_a, half_h_a, cos_a, sin_a, area_a = (field[..., :, None] for field in fields)
    x_b, y_b, half_w_b, half_h_b, cos_b, sin_b, area_b = (field[..., None, :] for field in fields)
    dx, dy = x_a - x_b, y_a - y_b
    cos, sin = abs(cos_a * cos_b + sin_a * sin_b), abs(sin_a * cos_b - cos_a * sin_b)

    def shared_length(offset: Array, half_extent: Array, half_side: Array) -> Array:
        return xp.clip(
            xp.minimum(offset + half_extent, half_side) - xp.maximum(offset - half_extent, -half_side), 0, None
        )

    along = shared_length(dx * cos_b + dy * sin_b, half_w_a * cos + half_h_a * sin, half_w_b)
    across = shared_length(dy * cos_b - dx * sin_b, half_w_a * sin + half_h_a * cos, half_h_b)
    fraction = threshold / (1 + threshold)  # of the two areas' sum, which the intersection must exceed
    return xp.minimum(along * across, area_a) > fraction * area_a + fraction * area_b


def near_pairs(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices into a (n, 5) and b (m, 5) of all pairs for which `may_overlap` is true.

    The boxes of `a` are halved along their longer axis until few pairs remain, so a scene takes about n log n.
    """
    xyxy_a, xyxy_b = to_xyxy(a), to_xyxy(b)
    pairs = [np.zeros((2, 0), int)]
    pending = [(np.arange(len(a)), np.arange(len(b)))] if len(a) else []
    while pending:
        rows, cols = pending.pop()
        low, high = xyxy_a[rows, :2].min(0), xyxy_a[rows, 2:].max(0)
        cols = cols[((xyxy_b[cols, :2] < high) & (xyxy_b[cols, 2:] > low)).all(1)]
        if len(rows) > 1 and len(rows) * len(cols) > _PAIRS_AT_ONCE // 16:
            centres = a[rows, :2]
            longer_axis = np.ptp(centres, axis=0).argmax()
            rows = rows[centres[:, longer_axis].argsort()]
            pending += [(half, cols) for half in np.array_split(rows, 2)]
        else:
            row, col = np.nonzero(may_overlap(a[rows], b[cols]))
            pairs.append(np.stack([rows[row], cols[col]]))
    first, second = np.hstack(pairs)
    return first, second


def visible_fraction(boxes: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the fraction of each box (n, 5) that lies inside an image of `size` = (width, height)."""
    frame = np.broadcast_to([*(size / 2), *size, 0], boxes.shape)
    return intersection(boxes, frame) / np.maximum(boxes[:, 2] * boxes[:, 3], _TINY)


def iou(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Compute the exact intersection over union of every box in `a` with every box in `b`.

    Args:
        a: boxes (n, 5) as (cx, cy, w, h, angle in radians).
        b: boxes (m, 5).

    Returns:
        The IoUs (n, m) in float64. A box without area overlaps nothing.

    Raises:
        ValueError: either argument is not a list of boxes.
    """
    a, b = as_boxes(a), as_boxes(b)
    result = np.zeros((len(a), len(b)))
    chunk = max(1, _PAIRS_AT_ONCE // max(1, len(b)))
    for start in range(0, len(a), chunk):
        rows, cols = np.nonzero(may_overlap(a[start : start + chunk], b))
        result[start + rows, cols] = paired_iou(a[start + rows], b[cols])
    return result
