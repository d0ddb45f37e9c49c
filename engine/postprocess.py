"""Turns the head's raw outputs into detections.

Between the two, detections are "rows": a float32 array (n, 7) of (cx, cy, w, h, angle, score, label), in the pixels of
the resized image. The NMS kernel writes the same rows on a GPU.
"""

import numpy as np

from ..data.results import Detections
from ..errors import DiffdetError
from ..geometry import le90, nms
from ..geometry.boxes import clip_to_image
from .settings import Settings


def suppress(boxes: np.ndarray, scores: np.ndarray, settings: Settings) -> np.ndarray:
    """Pool each step's n best (box, class) pairs and run NMS on them, as the NMS kernel does.

    boxes (steps, n, 5) and scores (steps, n, classes) give rows (survivors, 7), best first.
    """
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        return np.full((1, 7), np.nan, np.float32)  # as from the kernel; `to_detections` refuses it
    # Keep what passes the model's default threshold too, since `crowds.must_split` counts those rows.
    threshold = min(settings.score, settings.manifest.score)
    classes = scores.shape[2]
    groups = scores.reshape(min(settings.groups, len(scores)), -1)
    top_k = groups.shape[1] // classes
    selected = []
    for number, group in enumerate(groups):
        # A box can only be suppressed by a better one, so the threshold may come before NMS.
        lowest = max(threshold, np.partition(group, -top_k)[-top_k])
        passed = np.flatnonzero(group >= lowest)
        best = passed[np.argsort(-group[passed], kind="stable")[:top_k]]
        selected.append(number * len(group) + best)
    pairs = np.concatenate(selected)  # indices into the flattened scores
    rows = np.column_stack([boxes.reshape(-1, 5)[pairs // classes], groups.ravel()[pairs], pairs % classes])
    if settings.manifest.nms >= 1:  # no IoU exceeds 1, so nothing is suppressed
        return rows[np.argsort(-rows[:, 5], kind="stable")].astype(np.float32)
    return rows[nms(rows[:, :5], rows[:, 5], settings.manifest.nms, rows[:, 6])].astype(np.float32)


def cross_class_nms(detections: Detections, settings: Settings) -> Detections:
    """Drop each detection that overlaps a better one of any class, if the manifest asks for that."""
    threshold = settings.manifest.cross_class_nms
    if threshold is None or len(np.unique(detections.labels)) < 2:
        return detections
    kept = nms(detections.boxes, detections.scores, threshold)
    return Detections(detections.boxes[kept], detections.scores[kept], detections.labels[kept], detections.classes)


def to_detections(rows: np.ndarray, shape: tuple[int, ...], settings: Settings) -> Detections:
    """Apply the score threshold, and scale and clip the rows to the original image, which has this `shape`."""
    if not np.isfinite(rows).all():
        raise DiffdetError("the model's output is not finite; if it ran in FP16, run 'diffdet calibrate' or use fp32")
    manifest = settings.manifest
    rows = rows[rows[:, 5] >= settings.score]
    height, width = np.array(shape[:2])
    resized_height, resized_width = manifest.resize.scaled(shape)
    x_factor, y_factor = width / resized_width, height / resized_height
    rows[:, :4] *= np.array([x_factor, y_factor, x_factor, y_factor])
    rows[:, :5] = clip_to_image(rows[:, :5], manifest.clip, width, height)
    if manifest.clip != "none":
        rows = rows[(rows[:, 2:4] > 0).all(1)]
    detections = Detections(le90(rows[:, :5]), rows[:, 5].copy(), rows[:, 6].astype(np.int64), manifest.classes)
    return cross_class_nms(detections, settings)
