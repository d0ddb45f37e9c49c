"""What `engine.postprocess` does, as nodes whose shapes do not depend on data. Masks are floats, 0 or 1."""

import math

import numpy as np

from ...engine.settings import Settings
from ...geometry.boxes import clip_to_image, le90
from ...geometry.overlap import may_exceed, paired_iou
from .tracer import Traced

MAX_TOP_K = 3840
"""TensorRT's limit, and so the most candidates that reach NMS."""
ROUNDS, RIVALS, PASSES = 4, 8, 4
"""The fixed work of NMS; docs/embedding.md says how much of it real images need."""
_ROUNDS_ACROSS_CLASSES = 2  # few boxes are left to be rivals by then


def _rounds(candidates: int) -> int:
    """More candidates make larger clusters, so each doubling beyond 1024 adds a round."""
    return ROUNDS + max(0, math.ceil(math.log2(candidates / 1024)))


def _pick(table: Traced, indices: Traced) -> Traced:
    """For each image, the rows of `table` (batch, n, ...) at `indices` (batch, ...)."""
    batch, count, *fields = table.shape
    if batch > 1:
        first_rows = np.arange(batch, dtype=np.int64) * count
        indices = indices + first_rows.reshape(batch, *[1] * (len(indices.shape) - 1))
    return table.tracer.take(table.reshape(batch * count, *fields), indices, 0)


def survivors(boxes: Traced, eligible: Traced, threshold: float, rounds: int, labels: Traced | None = None) -> Traced:
    """The mask (batch, n) of greedy NMS among the `eligible` of boxes (batch, n, 5), which come best first.

    A box survives unless a better survivor overlaps it. Each pass applies that rule to all boxes at once, and greedy
    NMS is its fixed point. The IoU of all pairs would cost too much, so in each round a box is measured against
    only a few rivals: the best that may overlap it, still survive, and have not been measured yet.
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
        rival_boxes = _pick(boxes, rivals)
        overlap = paired_iou(rival_boxes, xp.broadcast_to(boxes[..., None, :], rival_boxes.shape))
        all_rivals.append(rivals)
        all_overlaps.append(((overlap > threshold) & (chosen > 0)).as_float())

        rivals, overlaps = xp.concatenate(all_rivals, -1), xp.concatenate(all_overlaps, -1)
        for _ in range(PASSES):
            alive = eligible * (1 - (overlaps * _pick(alive, rivals)).max(-1))
    return alive


def _candidates(boxes: Traced, scores: Traced, groups: int) -> tuple[Traced, Traced, Traced]:
    """The boxes, scores and labels of the best (box, class) pairs, best first. Each group gives one for each box."""
    xp, (batch, count, classes) = boxes.tracer, scores.shape
    each = count // groups
    best, pairs = xp.top_k(scores.reshape(batch, groups, each * classes), min(each, MAX_TOP_K))
    if groups > 1:
        pairs = pairs + np.arange(groups, dtype=np.int64)[:, None] * each * classes
    best, pairs = best.reshape(batch, -1), pairs.reshape(batch, -1)
    if groups > 1:
        best, order = xp.top_k(best, min(count, MAX_TOP_K))
        pairs = _pick(pairs, order)
    rows, labels = divmod(pairs, classes)
    return _pick(boxes, rows), best, labels.as_float()


def _in_yolo_layout(boxes: Traced, scores: Traced, labels: Traced, upright: bool) -> Traced:
    if upright:
        centres, halves = boxes[..., :2], boxes[..., 2:4] / 2
        fields = [centres - halves, centres + halves, scores[..., None], labels[..., None]]
    else:
        boxes = le90(boxes)
        fields = [boxes[..., :4], scores[..., None], labels[..., None], boxes[..., 4:]]
    return boxes.tracer.concatenate(fields, -1)


def detections(boxes: Traced, scores: Traced, settings: Settings, width: int, height: int, most: int) -> Traced:
    """The output (batch, most, 7 or 6), from the pooled steps' boxes (batch, n, 5) and scores (batch, n, classes)."""
    xp, manifest, batch = boxes.tracer, settings.manifest, boxes.shape[0]
    # The detector refuses numbers that are not finite. A graph cannot, so it gives NaN, which is not "no objects".
    finite = (abs(xp.concatenate([boxes, scores], -1)) < np.finfo(np.float32).max).as_float()
    is_sound = finite.reshape(batch, 1, 1, -1).min(-1) > 0
    boxes, scores = xp.where(is_sound, boxes, 0), xp.where(is_sound, scores, 0)

    boxes, scores, labels = _candidates(boxes, scores, settings.groups)
    count = scores.shape[1]
    kept = (scores >= settings.score).as_float()
    if manifest.nms < 1:
        kept = survivors(boxes, kept, manifest.nms, _rounds(count), labels)
    if manifest.clip != "none":
        boxes = clip_to_image(boxes, manifest.clip, width, height)
        kept = kept * (boxes[..., 2:4].min(-1) > 0).as_float()
    if manifest.cross_class_nms is not None and len(manifest.classes) > 1:
        kept = survivors(boxes, kept, manifest.cross_class_nms, _ROUNDS_ACROSS_CLASSES)

    priority, order = xp.top_k(kept * np.arange(count, 0, -1, dtype=np.float32), min(most, count))
    rows = _pick(_in_yolo_layout(boxes, scores, labels, manifest.upright), order)
    rows = xp.pad(xp.where(priority[..., None] > 0, rows, 0), (batch, most, rows.shape[-1]))
    return xp.where(is_sound, rows, np.nan)
