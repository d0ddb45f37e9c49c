"""From the steps' raw outputs to detections. Rows are (cx, cy, w, h, angle, score, label)."""

import numpy as np

from ..data.results import Detections
from ..errors import DiffdetError
from ..geometry import le90, nms
from .settings import Settings


def check_finite(*arrays: np.ndarray) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise DiffdetError("the model's output is not finite; if it ran in FP16, run 'diffdet calibrate' or use fp32")


def suppress(boxes: np.ndarray, scores: np.ndarray, settings: Settings) -> np.ndarray:
    """Pool each step's n best (box, class) pairs and suppress them, as the NMS kernel does.

    boxes (steps, n, 5) and scores (steps, n, classes) give rows (survivors, 7), best first.
    """
    check_finite(boxes, scores)
    classes = scores.shape[2]
    flat = scores.reshape(min(settings.groups, len(scores)), -1)
    count = flat.shape[1] // classes
    chosen = []
    for step, pairs in enumerate(flat):
        # A box can only be suppressed by a better one, so the threshold may come first.
        floor = max(settings.score, np.partition(pairs, -count)[-count])
        passed = np.flatnonzero(pairs >= floor)
        chosen.append(step * len(pairs) + passed[np.argsort(-pairs[passed], kind="stable")[:count]])
    pair = np.concatenate(chosen)
    rows = np.column_stack([boxes.reshape(-1, 5)[pair // classes], flat.ravel()[pair], pair % classes])
    return rows[nms(rows[:, :5], rows[:, 5], settings.manifest.nms, rows[:, 6])].astype(np.float32)


def suppress_each(boxes: np.ndarray, scores: np.ndarray, settings: Settings) -> list[np.ndarray]:
    """`suppress` for every image of a batch."""
    return [suppress(*image, settings) for image in zip(boxes, scores, strict=True)]


def _clip(boxes: np.ndarray, rule: str, size: np.ndarray) -> np.ndarray:
    """Upstream's habits, in place; `size` is (w, h). Returns which boxes are kept."""
    if rule == "corners":
        low, high = ((boxes[:, :2] + side * boxes[:, 2:4]).clip(0, size) for side in (-0.5, 0.5))
        boxes[:, :2], boxes[:, 2:4] = (low + high) / 2, high - low
    elif rule == "fields":
        boxes[:, :4] = boxes[:, :4].clip(0, np.tile(size, 2))
    return np.logical_or((boxes[:, 2:4] > 0).all(1), rule == "none")


def to_detections(rows: np.ndarray, image: np.ndarray, settings: Settings) -> Detections:
    """Apply the score threshold and return to the original image's pixels."""
    rows, manifest = rows[rows[:, 5] >= settings.score], settings.manifest
    size = np.array(image.shape[1::-1])
    rows[:, :4] *= np.tile(size / manifest.resize.scaled(image.shape)[::-1], 2)
    rows = rows[_clip(rows, manifest.clip, size)]
    if manifest.cross_class_nms is not None:
        rows = rows[nms(rows[:, :5], rows[:, 5], manifest.cross_class_nms)]
    return Detections(le90(rows[:, :5]), rows[:, 5].copy(), rows[:, 6].astype(np.int64), manifest.classes)
