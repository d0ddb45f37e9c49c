"""From the steps' raw outputs to detections. Rows are (cx, cy, w, h, angle, score, label)."""

import numpy as np

from ..data.results import Detections
from ..errors import DiffdetError
from ..geometry import le90, nms
from .sampling import Settings


def check_finite(*arrays: np.ndarray) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise DiffdetError("the model's output is not finite; if it ran in FP16, use the precision fp32")


def suppress(boxes: np.ndarray, scores: np.ndarray, settings: Settings) -> np.ndarray:
    """Pool each step's n best (box, class) pairs and suppress them, as the NMS kernel does.

    boxes (steps, n, 5) and scores (steps, n, classes) give rows (survivors, 7), best first.
    """
    check_finite(boxes, scores)
    _, count, classes = scores.shape
    flat = scores.reshape(len(scores), -1)
    chosen = []
    for step, pairs in enumerate(flat):
        # A box can only be suppressed by a better one, so the threshold may come first.
        floor = max(settings.score, np.partition(pairs, -count)[-count])
        passed = np.flatnonzero(pairs >= floor)
        chosen.append(step * len(pairs) + passed[np.argsort(-pairs[passed], kind="stable")[:count]])
    pair = np.concatenate(chosen)
    rows = np.column_stack([boxes.reshape(-1, 5)[pair // classes], flat.ravel()[pair], pair % classes])
    return rows[nms(rows[:, :5], rows[:, 5], settings.manifest.nms, rows[:, 6])].astype(np.float32)


def to_detections(rows: np.ndarray, image: np.ndarray, settings: Settings) -> Detections:
    """Apply the score threshold and return to the original image's pixels."""
    rows = rows[rows[:, 5] >= settings.score]
    height, width = settings.manifest.resize.size(image)
    sx, sy = image.shape[1] / width, image.shape[0] / height
    boxes = le90(rows[:, :5] * np.array([sx, sy, sx, sy, 1], np.float32))
    return Detections(boxes, rows[:, 5].copy(), rows[:, 6].astype(np.int64), settings.manifest.classes)
