"""Greedy non-maximum suppression of oriented boxes."""

import numpy as np
from numpy.typing import ArrayLike

from .boxes import as_boxes
from .overlap import iou

_BLOCK = 128


def nms(boxes: ArrayLike, scores: ArrayLike, threshold: float, labels: ArrayLike | None = None) -> np.ndarray:
    """Indices of the boxes that survive, best first; equal scores keep their order.

    A box goes when its exact IoU with a better survivor of the same label exceeds `threshold`.
    """
    boxes, scores = as_boxes(boxes), np.asarray(scores, np.float64)
    labels = np.zeros(len(boxes), int) if labels is None else np.asarray(labels)
    if not scores.shape == labels.shape == (len(boxes),):
        raise ValueError(f"{len(boxes)} boxes, but scores are {scores.shape} and labels {labels.shape}")
    order = np.argsort(-scores, kind="stable")
    kept = np.zeros(len(boxes), bool)
    for label in np.unique(labels):
        waiting = order[labels[order] == label]
        while len(waiting):
            # Settle the best few among themselves; only their survivors meet the rest.
            block, waiting = waiting[:_BLOCK], waiting[_BLOCK:]
            beats = np.triu(iou(boxes[block], boxes[block]) > threshold, 1)
            alive = np.ones(len(block), bool)
            for row in np.flatnonzero(beats.any(1)):
                if alive[row]:
                    alive &= ~beats[row]
            kept[block[alive]] = True
            waiting = waiting[~(iou(boxes[block[alive]], boxes[waiting]) > threshold).any(0)]
    return order[kept[order]]
