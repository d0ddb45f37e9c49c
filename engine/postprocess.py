"""From the steps' raw outputs to detections. Rows are (cx, cy, w, h, angle, score, label)."""

import numpy as np

from ..data.results import Detections
from ..errors import DiffdetError
from ..geometry import le90, nms
from ..geometry.boxes import clip_to_image
from .settings import Settings


def suppress(boxes: np.ndarray, scores: np.ndarray, settings: Settings) -> np.ndarray:
    """Pool each step's n best (box, class) pairs and suppress them, as the NMS kernel does.

    boxes (steps, n, 5) and scores (steps, n, classes) give rows (survivors, 7), best first.
    """
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        return np.full((1, 7), np.nan, np.float32)  # as from the kernel; `to_detections` refuses it
    threshold = min(settings.score, settings.manifest.score)  # crowding is judged at the model's own threshold
    classes = scores.shape[2]
    flat = scores.reshape(min(settings.groups, len(scores)), -1)
    count = flat.shape[1] // classes
    chosen = []
    for step, pairs in enumerate(flat):
        # A box can only be suppressed by a better one, so the threshold may come first.
        floor = max(threshold, np.partition(pairs, -count)[-count])
        passed = np.flatnonzero(pairs >= floor)
        chosen.append(step * len(pairs) + passed[np.argsort(-pairs[passed], kind="stable")[:count]])
    pair = np.concatenate(chosen)
    rows = np.column_stack([boxes.reshape(-1, 5)[pair // classes], flat.ravel()[pair], pair % classes])
    if settings.manifest.nms >= 1:  # no IoU exceeds it
        return rows[np.argsort(-rows[:, 5], kind="stable")].astype(np.float32)
    return rows[nms(rows[:, :5], rows[:, 5], settings.manifest.nms, rows[:, 6])].astype(np.float32)


def one_class_each(found: Detections, settings: Settings) -> Detections:
    """For a model that gives an object one class, drop what lies on a better detection of another."""
    threshold = settings.manifest.cross_class_nms
    if threshold is None or len(np.unique(found.labels)) < 2:
        return found
    kept = nms(found.boxes, found.scores, threshold)
    return Detections(found.boxes[kept], found.scores[kept], found.labels[kept], found.classes)


def to_detections(rows: np.ndarray, shape: tuple[int, ...], settings: Settings) -> Detections:
    """Apply the score threshold, and return to the pixels of the original image, which has this `shape`."""
    if not np.isfinite(rows).all():
        raise DiffdetError("the model's output is not finite; if it ran in FP16, run 'diffdet calibrate' or use fp32")
    rows, manifest = rows[rows[:, 5] >= settings.score], settings.manifest
    size = np.array(shape[1::-1])
    rows[:, :4] *= np.tile(size / manifest.resize.scaled(shape)[::-1], 2)
    rows[:, :5] = clip_to_image(rows[:, :5], manifest.clip, *size)
    if manifest.clip != "none":
        rows = rows[(rows[:, 2:4] > 0).all(1)]
    found = Detections(le90(rows[:, :5]), rows[:, 5].copy(), rows[:, 6].astype(np.int64), manifest.classes)
    return one_class_each(found, settings)
