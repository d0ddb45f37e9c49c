"""When a tile has too many objects for its boxes, and how it is then split.

Several boxes gather on each object, so a pass starts to miss objects long before it has a detection for every box.
More boxes would not do: ReDiffDet's backbone gives a fixed number of conditional boxes, and an engine has a limit.
"""

from dataclasses import replace

import numpy as np

from ..data.results import Detections
from ..geometry import iou
from ..geometry.resize import STRIDE
from .settings import Settings

_BOXES_PER_OBJECT = 6
_PART = 0.6  # of the tile's side, so that two parts with their overlap cover it
_SMALLEST_PART = 128  # in the model's pixels
_SAME_OBJECT = 0.2  # IoU


def _scale(shape: tuple[int, ...], settings: Settings) -> float:
    """Parts are seen at the tile's scale. But an image that was shrunk only to save tiling it gets its own back."""
    rule = settings.manifest.resize
    return settings.scale if settings.tile is None and rule.tile and not rule.enlarge else rule.factor(shape)


def _part_side(shape: tuple[int, ...], settings: Settings) -> int:
    """In the model's pixels. Sides step down from the model's tile, so that parts have only a few shapes."""
    longest, side = max(shape[:2]) * _scale(shape, settings), settings.manifest.resize.tile_side
    while side > 0.8 * longest:
        side = min(side - STRIDE, STRIDE * round(side * _PART / STRIDE))
    return side


def must_split(rows: np.ndarray, shape: tuple[int, ...], settings: Settings) -> bool:
    """Whether the rows of a tile of this shape show it to be crowded. A chosen number of boxes is obeyed."""
    if not settings.follows_image:
        return False
    objects = int(np.count_nonzero(rows[:, 5] >= settings.manifest.score))
    crowded = objects * _BOXES_PER_OBJECT > settings.for_tile(shape).boxes
    return crowded and _part_side(shape, settings) >= _SMALLEST_PART


def for_parts(shape: tuple[int, ...], settings: Settings) -> Settings:
    """Settings that cut a tile of this shape into parts."""
    rule, side = settings.manifest.resize, _part_side(shape, settings)
    tile = round(side / _scale(shape, settings))
    to_side = replace(rule, long_side=side, short_side=side, enlarge=True, square=False, tile=0)
    return replace(settings.with_resize(to_side), tile=tile, overlap=None, scale=1.0, labels=None)


def with_large_objects(in_parts: Detections, in_whole: Detections, overlap: int) -> Detections:
    """Add what the parts missed for being longer than their `overlap`: no part need have seen such an object whole."""
    large = in_whole[in_whole.boxes[:, 2] > overlap]
    same = (iou(large.boxes, in_parts.boxes) > _SAME_OBJECT) & (large.labels[:, None] == in_parts.labels)
    missed = large[~same.any(1)]
    boxes = np.concatenate([in_parts.boxes, missed.boxes])
    scores = np.concatenate([in_parts.scores, missed.scores])
    labels = np.concatenate([in_parts.labels, missed.labels])
    return Detections(boxes, scores, labels, in_parts.classes)[np.argsort(-scores, kind="stable")]
