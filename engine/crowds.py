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

_BOXES_PER_OBJECT = 6  # a tile with fewer boxes than this for each detected object is crowded
_PART_FRACTION = 0.6  # of the tile's side, so that two parts with their overlap cover it
_SMALLEST_PART = 128  # in the model's pixels
_SAME_OBJECT_IOU = 0.2


def _part_scale(shape: tuple[int, ...], settings: Settings) -> float:
    """Return the factor by which the parts of a tile are resized for the model.

    It is the tile's factor, except that an image that was shrunk only to avoid tiling gets its full resolution back.
    """
    rule = settings.manifest.resize
    if settings.tile is None and rule.tile and not rule.enlarge:
        return settings.scale
    return rule.factor(shape)


def _part_side(shape: tuple[int, ...], settings: Settings) -> int:
    """Return a part's side in the model's pixels. Sides step down from the model's tile, so only a few occur."""
    longest = max(shape[:2]) * _part_scale(shape, settings)
    side = settings.manifest.resize.tile_side
    while side > 0.8 * longest:
        side = min(side - STRIDE, STRIDE * round(side * _PART_FRACTION / STRIDE))
    return side


def must_split(rows: np.ndarray, shape: tuple[int, ...], settings: Settings) -> bool:
    """Return whether a tile's rows after NMS show it to be crowded. It never is if the caller chose `boxes`."""
    if not settings.follows_image:
        return False
    objects = int(np.count_nonzero(rows[:, 5] >= settings.manifest.score))
    crowded = objects * _BOXES_PER_OBJECT > settings.for_tile(shape).boxes
    return crowded and _part_side(shape, settings) >= _SMALLEST_PART


def for_parts(shape: tuple[int, ...], settings: Settings) -> Settings:
    """Return the settings that cut a tile of this shape into parts, as if it were a scene."""
    rule, side = settings.manifest.resize, _part_side(shape, settings)
    tile = round(side / _part_scale(shape, settings))
    part_rule = replace(rule, long_side=side, short_side=side, enlarge=True, square=False, tile=0)
    return replace(settings.with_resize(part_rule), tile=tile, overlap=None, scale=1.0, labels=None)


def with_large_objects(in_parts: Detections, in_whole: Detections, overlap: int) -> Detections:
    """Return the parts' detections, and those of the whole tile that the parts missed for being large.

    An object that is longer than the parts' `overlap` may not lie whole in any part.
    """
    large = in_whole[in_whole.boxes[:, 2] > overlap]
    same = (iou(large.boxes, in_parts.boxes) > _SAME_OBJECT_IOU) & (large.labels[:, None] == in_parts.labels)
    missed = large[~same.any(1)]
    boxes = np.concatenate([in_parts.boxes, missed.boxes])
    scores = np.concatenate([in_parts.scores, missed.scores])
    labels = np.concatenate([in_parts.labels, missed.labels])
    return Detections(boxes, scores, labels, in_parts.classes)[np.argsort(-scores, kind="stable")]
