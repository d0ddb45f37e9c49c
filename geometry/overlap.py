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
    """The area shared by boxes a and b, pair by pair. Both are (..., 5), of one shape."""
    xp = namespace(a)
    dx, dy, cos, sin = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1], xp.cos(b[..., 4]), xp.sin(b[..., 4])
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
    """IoU of boxes a and b, pair by pair. A box without area overlaps nothing."""
    xp = namespace(a)
    area_a, area_b = a[..., 2] * a[..., 3], b[..., 2] * b[..., 3]
    shared = xp.minimum(xp.clip(intersection(a, b), 0, None), xp.minimum(area_a, area_b))
    union = area_a + area_b - shared
    return shared / xp.where(union > 0, union, 1.0)


def may_overlap(a: Array, b: Array) -> Array:
    """Whether the upright hulls of boxes (..., n, 5) and (..., m, 5) meet, as (..., n, m)."""
    xp = namespace(a)

    def reach(boxes: Array) -> tuple[Array, Array]:
        _, _, w, h, angle = columns(boxes)
        cos, sin = abs(xp.cos(angle)), abs(xp.sin(angle))
        return (w * cos + h * sin) / 2, (w * sin + h * cos) / 2

    near_x, near_y = (
        abs(a[..., :, None, axis] - b[..., None, :, axis]) < of_a[..., :, None] + of_b[..., None, :]
        for axis, (of_a, of_b) in enumerate(zip(reach(a), reach(b), strict=True))
    )
    return near_x & near_y


def may_exceed(boxes: Array, threshold: float) -> Array:
    """For boxes (..., n, 5), a matrix (..., n, n) that is true at least where a pair's IoU exceeds `threshold`.

    Each box is widened to its hull in the other's frame. Unlike upright hulls, that parts ships moored side by side.
    """
    xp = namespace(boxes)
    cx, cy, w, h, angle = columns(boxes)
    fields = cx, cy, w / 2, h / 2, xp.cos(angle), xp.sin(angle), w * h
    x_a, y_a, half_w_a, half_h_a, cos_a, sin_a, area_a = (field[..., :, None] for field in fields)
    x_b, y_b, half_w_b, half_h_b, cos_b, sin_b, area_b = (field[..., None, :] for field in fields)
    dx, dy = x_a - x_b, y_a - y_b
    cos, sin = abs(cos_a * cos_b + sin_a * sin_b), abs(sin_a * cos_b - cos_a * sin_b)

    def shared_length(offset: Array, reach: Array, half_side: Array) -> Array:
        return xp.clip(xp.minimum(offset + reach, half_side) - xp.maximum(offset - reach, -half_side), 0, None)

    along = shared_length(dx * cos_b + dy * sin_b, half_w_a * cos + half_h_a * sin, half_w_b)
    across = shared_length(dy * cos_b - dx * sin_b, half_w_a * sin + half_h_a * cos, half_h_b)
    share = threshold / (1 + threshold)  # of the two areas' sum, which the intersection must exceed
    return xp.minimum(along * across, area_a) > share * area_a + share * area_b


def near_pairs(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of all pairs from (n, 5) and (m, 5) whose hulls meet, in about n log n for a scene."""
    of_a, of_b = to_xyxy(a), to_xyxy(b)
    found, waiting = [np.zeros((2, 0), int)], [(np.arange(len(a)), np.arange(len(b)))] if len(a) else []
    while waiting:
        rows, cols = waiting.pop()
        cols = cols[((of_b[cols, :2] < of_a[rows, 2:].max(0)) & (of_b[cols, 2:] > of_a[rows, :2].min(0))).all(1)]
        if len(rows) > 1 and len(rows) * len(cols) > _PAIRS_AT_ONCE // 16:
            centres = a[rows, :2]
            rows = rows[centres[:, np.ptp(centres, axis=0).argmax()].argsort()]
            waiting += [(half, cols) for half in np.array_split(rows, 2)]
        else:
            row, col = np.nonzero(may_overlap(a[rows], b[cols]))
            found.append(np.stack([rows[row], cols[col]]))
    first, second = np.hstack(found)
    return first, second


def visible_share(boxes: np.ndarray, size: np.ndarray) -> np.ndarray:
    """How much of each box (n, 5) lies in an image of `size` = (w, h)."""
    frame = np.broadcast_to([*(size / 2), *size, 0], boxes.shape)
    return intersection(boxes, frame) / np.maximum(boxes[:, 2] * boxes[:, 3], _TINY)


def iou(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """Exact IoU of every pair: (n, 5) and (m, 5) give (n, m), in float64."""
    a, b = as_boxes(a), as_boxes(b)
    result = np.zeros((len(a), len(b)))
    chunk = max(1, _PAIRS_AT_ONCE // max(1, len(b)))
    for start in range(0, len(a), chunk):
        rows, cols = np.nonzero(may_overlap(a[start : start + chunk], b))
        result[start + rows, cols] = paired_iou(a[start + rows], b[cols])
    return result
