"""Greedy non-maximum suppression of oriented boxes."""

import numpy as np
from numpy.typing import ArrayLike

from .boxes import as_boxes, to_xyxy
from .overlap import paired_iou

_BLOCK = 128  # up to this many boxes, every pair is compared
_KEPT_AT_ONCE = 64  # kept boxes are taken in groups of neighbours, since such a group meets few candidates
_PAIRS_AT_ONCE = 1 << 12


def _xyxy_meet(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return whether upright boxes meet. The first axis holds left, top, right and bottom, and the rest broadcast."""
    return (a[0] < b[2]) & (b[0] < a[2]) & (a[1] < b[3]) & (b[1] < a[3])


class _Suppression:
    """NMS of boxes that are sorted by label, and then best first. The methods take and return indices into them."""

    def __init__(self, boxes: np.ndarray, labels: np.ndarray, threshold: float) -> None:
        self._boxes, self._labels, self._threshold = boxes, labels, threshold
        self._xyxy, self._areas = np.ascontiguousarray(to_xyxy(boxes).T), boxes[:, 2] * boxes[:, 3]

    def _exceeding(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the positions of the pairs (a[i], b[i]) whose IoU exceeds the threshold.

        The overlap of their upright boxes rules out most pairs, so few need the exact IoU.
        """
        positions = [np.zeros(0, int)]
        for start in range(0, len(a), _PAIRS_AT_ONCE):
            first, second = a[start : start + _PAIRS_AT_ONCE], b[start : start + _PAIRS_AT_ONCE]
            xyxy_a, xyxy_b = self._xyxy.take(first, 1), self._xyxy.take(second, 1)
            sides = np.minimum(xyxy_a[2:], xyxy_b[2:]) - np.maximum(xyxy_a[:2], xyxy_b[:2])
            area_a, area_b = self._areas[first], self._areas[second]
            max_intersection = np.minimum(sides[0] * sides[1], np.minimum(area_a, area_b))
            possible = np.flatnonzero(
                max_intersection * (1 + 1e-6) >= self._threshold * (area_a + area_b - max_intersection)
            )
            if len(possible):
                exact = paired_iou(self._boxes[first[possible]], self._boxes[second[possible]])
                positions.append(start + possible[exact > self._threshold])
        return np.concatenate(positions)

    def _survivors_of_block(self, block: np.ndarray) -> np.ndarray:
        """Run NMS on a few boxes by comparing every pair."""
        xyxy, labels = self._xyxy.take(block, 1), self._labels[block]
        better, worse = np.nonzero(np.triu(_xyxy_meet(xyxy[..., None], xyxy) & (labels[:, None] == labels), 1))
        exceeding = self._exceeding(block[better], block[worse])
        suppresses = np.zeros((len(block), len(block)), bool)
        suppresses[better[exceeding], worse[exceeding]] = True
        alive = np.ones(len(block), bool)
        for row in np.flatnonzero(suppresses.any(1)):
            if alive[row]:
                alive &= ~suppresses[row]
        return block[alive]

    def _not_suppressed(self, kept: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return the `candidates` that none of the `kept` boxes suppresses."""
        kept = kept[np.argsort(self._boxes[kept, 0])]
        candidate_xyxy, alive = self._xyxy.take(candidates, 1), np.ones(len(candidates), bool)
        for start in range(0, len(kept), _KEPT_AT_ONCE):
            group = kept[start : start + _KEPT_AT_ONCE]
            xyxy = self._xyxy.take(group, 1)
            group_xyxy = np.concatenate([np.fmin.reduce(xyxy[:2], 1), np.fmax.reduce(xyxy[2:], 1)])
            near = np.flatnonzero(alive & _xyxy_meet(group_xyxy, candidate_xyxy))
            better, worse = np.nonzero(_xyxy_meet(xyxy[..., None], candidate_xyxy.take(near, 1)))
            met = near[worse]
            alive[met[self._exceeding(group[better], candidates[met])]] = False
        return candidates[alive]

    def survivors(self, indices: np.ndarray) -> np.ndarray:
        """Return the `indices` that survive NMS.

        This recurses on the first half, and then compares only that half's survivors with the second half. Since the
        boxes are sorted by label, the two halves share at most one label.
        """
        if len(indices) <= _BLOCK:
            return self._survivors_of_block(indices)
        middle = len(indices) // 2
        kept, rest = self.survivors(indices[:middle]), indices[middle:]
        label = self._labels[rest[0]]
        same_label = self._labels[rest] == label
        remaining = self._not_suppressed(kept[self._labels[kept] == label], rest[same_label])
        return np.concatenate([kept, self.survivors(np.concatenate([remaining, rest[~same_label]]))])


def nms(boxes: ArrayLike, scores: ArrayLike, threshold: float, labels: ArrayLike | None = None) -> np.ndarray:
    """Run greedy non-maximum suppression on oriented boxes.

    Args:
        boxes: (n, 5) as (cx, cy, w, h, angle in radians).
        scores: (n,).
        threshold: a box is dropped when its exact IoU with a better surviving box exceeds this.
        labels: (n,). If given, a box suppresses only boxes with the same label.

    Returns:
        The indices of the surviving boxes, best first. Equal scores keep their order.

    Raises:
        ValueError: the shapes of the arguments do not agree.
    """
    boxes, scores = as_boxes(boxes), np.asarray(scores, np.float64)
    labels = np.zeros(len(boxes), int) if labels is None else np.asarray(labels)
    if not scores.shape == labels.shape == (len(boxes),):
        raise ValueError(f"{len(boxes)} boxes, but scores are {scores.shape} and labels {labels.shape}")
    order = np.argsort(-scores, kind="stable")
    by_label = order[np.argsort(labels[order], kind="stable")]
    kept = np.zeros(len(boxes), bool)
    survivors = _Suppression(boxes[by_label], labels[by_label], threshold).survivors(np.arange(len(boxes)))
    kept[by_label[survivors]] = True
    return order[kept[order]]
