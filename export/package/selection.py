"""Traces the selection and NMS of `engine.postprocess` as nodes whose shapes do not depend on data.

Masks are floats that hold 0 or 1.
"""

import math

import numpy as np

from ...engine.settings import Settings
from ...geometry.boxes import clip_to_image, le90
from ...geometry.overlap import may_exceed, paired_iou
from .tracer import Traced

MAX_TOP_K = 3840
"""The largest K of TensorRT's TopK, and so the largest number of candidates that reach NMS."""
ROUNDS, RIVALS, PASSES = 5, 8, 4
"""NMS runs ROUNDS rounds. Each compares a box with RIVALS better boxes, and then suppresses in PASSES passes."""
_ROUNDS_ACROSS_CLASSES = 2  # Fewer are enough, since NMS within each class has removed most boxes.


def _rounds(candidates: int) -> int:
    """Return the number of rounds. More candidates form larger clusters, so each doubling beyond 1024 adds one."""
    return ROUNDS + max(0, math.ceil(math.log2(candidates / 1024)))


def _gather_rows(table: Traced, indices: Traced) -> Traced:
    """Return, for each image, the rows of `table` (batch, n, ...) at `indices` (batch, ...)."""
    batch, count, *fields = table.shape
    if batch > 1:
        first_rows = np.arange(batch, dtype=np.int64) * count
        indices = indices + np.expand_dims(first_rows, tuple(range(1, len(indices.shape))))
    return table.tracer.take(table.reshape(batch * count, *fields), indices, 0)


def nms_mask(boxes: Traced, eligible: Traced, threshold: float, rounds: int, labels: Traced | None = None) -> Traced:
    """Return the mask (batch, n) of the `eligible` boxes that greedy NMS keeps. `boxes` (batch, n, 5) come best first.

    A box survives unless a better survivor overlaps it. Each pass applies that rule to all boxes at once, and greedy
    NMS is its fixed point. The IoU of all pairs would cost too much, so each round compares a box with only a few
    rivals: the best boxes that may overlap it, still survive, and have not been compared with it yet. With `labels`,
    only boxes of the same class are rivals.
    """
    xp, count = boxes.tracer, boxes.shape[1]
    priority = xp.asarray(np.arange(count, 0, -1, dtype=np.float32))
    is_rival = may_exceed(boxes, threshold) & (priority[..., None] < priority)  # (batch, box, rival)
    if labels is not None:
        is_rival &= xp.equal(labels[..., :, None], labels[..., None, :])
    unmeasured = is_rival.as_float() * priority

    alive, all_rivals, all_overlaps = eligible, [], []
    for _ in range(rounds):
        waiting = unmeasured * alive[..., None, :]
        chosen, rivals = xp.top_k(waiting, min(RIVALS, count))
        unmeasured = unmeasured - waiting * (waiting >= chosen[..., -1:]).as_float()
        rival_boxes = _gather_rows(boxes, rivals)
        overlap = paired_iou(rival_boxes, xp.broadcast_to(boxes[..., None, :], rival_boxes.shape))
        all_rivals.append(rivals)
        all_overlaps.append(((overlap > threshold) & (chosen > 0)).as_float())

        rivals, overlaps = xp.concatenate(all_rivals, -1), xp.concatenate(all_overlaps, -1)
        for _ in range(PASSES):
            alive = eligible * (1 - (overlaps * _gather_rows(alive, rivals)).max(-1))
    return alive


def _candidates(boxes: Traced, scores: Traced, groups: int) -> tuple[Traced, Traced, Traced]:
    """Return the boxes, scores and labels of the best (box, class) pairs, best first.

    The boxes fall into equal `groups`, and each group contributes as many pairs as it has boxes.
    """
    xp = boxes.tracer
    batch, count, classes = scores.shape
    group_size = count // groups
    best, pairs = xp.top_k(scores.reshape(batch, groups, group_size * classes), min(group_size, MAX_TOP_K))
    if groups > 1:
        pairs = pairs + np.arange(groups, dtype=np.int64)[:, None] * group_size * classes
    best, pairs = best.reshape(batch, -1), pairs.reshape(batch, -1)
    if groups > 1:
        best, order = xp.top_k(best, min(count, MAX_TOP_K))
        pairs = _gather_rows(pairs, order)
    rows, labels = divmod(pairs, classes)
    return _gather_rows(boxes, rows), best, labels.as_float()


def _in_yolo_layout(boxes: Traced, scores: Traced, labels: Traced, upright: bool) -> Traced:
    """Return rows of (x1, y1, x2, y2, score, class) if `upright`, and else of (cx, cy, w, h, score, class, angle)."""
    if upright:
        centres, halves = boxes[..., :2], boxes[..., 2:4] / 2
        fields = [centres - halves, centres + halves, scores[..., None], labels[..., None]]
    else:
        boxes = le90(boxes)
        fields = [boxes[..., :4], scores[..., None], labels[..., None], boxes[..., 4:]]
    return boxes.tracer.concatenate(fields, -1)


def detections(boxes: Traced, scores: Traced, settings: Settings, width: int, height: int, max_rows: int) -> Traced:
    """Return the output (batch, max_rows, 7 or 6), padded with zeros.

    `boxes` (batch, n, 5) and `scores` (batch, n, classes) are those of all the steps that reach NMS.
    """
    xp, manifest, batch = boxes.tracer, settings.manifest, boxes.shape[0]
    # The detector raises an error on non-finite numbers. A graph cannot, so it outputs NaN: zeros mean "no objects".
    finite = (abs(xp.concatenate([boxes, scores], -1)) < np.finfo(np.float32).max).as_float()
    all_finite = finite.reshape(batch, 1, 1, -1).min(-1) > 0
    boxes, scores = xp.where(all_finite, boxes, 0), xp.where(all_finite, scores, 0)

    boxes, scores, labels = _candidates(boxes, scores, settings.groups)
    count = scores.shape[1]
    kept = (scores >= settings.score).as_float()
    if manifest.nms < 1:
        kept = nms_mask(boxes, kept, manifest.nms, _rounds(count), labels)
    if manifest.clip != "none":
        boxes = clip_to_image(boxes, manifest.clip, width, height)
        kept = kept * (boxes[..., 2:4].min(-1) > 0).as_float()
    if manifest.cross_class_nms is not None and len(manifest.classes) > 1:
        kept = nms_mask(boxes, kept, manifest.cross_class_nms, _ROUNDS_ACROSS_CLASSES)

    priority, order = xp.top_k(kept * np.arange(count, 0, -1, dtype=np.float32), min(max_rows, count))
    rows = _gather_rows(_in_yolo_layout(boxes, scores, labels, manifest.upright), order)
    rows = xp.pad(xp.where(priority[..., None] > 0, rows, 0), (batch, max_rows, rows.shape[-1]))
    return xp.where(all_finite, rows, np.nan)
