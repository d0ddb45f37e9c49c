"""Greedy non-maximum suppression of oriented boxes."""

import numpy as np
from numpy.typing import ArrayLike

from .boxes import as_boxes, to_xyxy
from .overlap import paired_iou

_BLOCK = 128  # boxes that are settled by comparing every pair
_WINNERS_AT_ONCE = 64  # neighbours, which meet few rivals
_PAIRS_AT_ONCE = 1 << 12


def _meet(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Whether hulls meet. Each has left, top, right and bottom on its first axis, and the rest broadcast."""
    return (a[0] < b[2]) & (b[0] < a[2]) & (a[1] < b[3]) & (b[1] < a[3])


class _Suppression:
    """Of boxes that are sorted by label, and then best first. The methods take and give indices."""

    def __init__(self, boxes: np.ndarray, labels: np.ndarray, threshold: float) -> None:
        self._boxes, self._labels, self._threshold = boxes, labels, threshold
        self._hulls, self._areas = np.ascontiguousarray(to_xyxy(boxes).T), boxes[:, 2] * boxes[:, 3]

    def _exceeding(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Which of these pairs overlap by more than the threshold. Most are ruled out by what their hulls share."""
        found = [np.zeros(0, int)]
        for start in range(0, len(a), _PAIRS_AT_ONCE):
            first, second = a[start : start + _PAIRS_AT_ONCE], b[start : start + _PAIRS_AT_ONCE]
            of_a, of_b = self._hulls.take(first, 1), self._hulls.take(second, 1)
            sides = np.minimum(of_a[2:], of_b[2:]) - np.maximum(of_a[:2], of_b[:2])
            area_a, area_b = self._areas[first], self._areas[second]
            most = np.minimum(sides[0] * sides[1], np.minimum(area_a, area_b))
            likely = np.flatnonzero(most * (1 + 1e-6) >= self._threshold * (area_a + area_b - most))
            if len(likely):
                exact = paired_iou(self._boxes[first[likely]], self._boxes[second[likely]])
                found.append(start + likely[exact > self._threshold])
        return np.concatenate(found)

    def _settle(self, block: np.ndarray) -> np.ndarray:
        edges, labels = self._hulls.take(block, 1), self._labels[block]
        better, worse = np.nonzero(np.triu(_meet(edges[..., None], edges) & (labels[:, None] == labels), 1))
        exceeding = self._exceeding(block[better], block[worse])
        beats = np.zeros((len(block), len(block)), bool)
        beats[better[exceeding], worse[exceeding]] = True
        alive = np.ones(len(block), bool)
        for row in np.flatnonzero(beats.any(1)):
            if alive[row]:
                alive &= ~beats[row]
        return block[alive]

    def _unbeaten(self, winners: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        """The `rivals` that none of the `winners` suppresses."""
        winners = winners[np.argsort(self._boxes[winners, 0])]
        of_rivals, alive = self._hulls.take(rivals, 1), np.ones(len(rivals), bool)
        for start in range(0, len(winners), _WINNERS_AT_ONCE):
            group = winners[start : start + _WINNERS_AT_ONCE]
            edges = self._hulls.take(group, 1)
            around = np.concatenate([np.fmin.reduce(edges[:2], 1), np.fmax.reduce(edges[2:], 1)])
            near = np.flatnonzero(alive & _meet(around, of_rivals))
            better, worse = np.nonzero(_meet(edges[..., None], of_rivals.take(near, 1)))
            alive[near[worse[self._exceeding(group[better], rivals[near[worse]])]]] = False
        return rivals[alive]

    def survivors(self, chosen: np.ndarray) -> np.ndarray:
        """Settle the first half; only its survivors meet the second, and only those of the label that both have."""
        if len(chosen) <= _BLOCK:
            return self._settle(chosen)
        winners, rest = self.survivors(chosen[: len(chosen) // 2]), chosen[len(chosen) // 2 :]
        label = self._labels[rest[0]]
        shared = self._labels[rest] == label
        unbeaten = self._unbeaten(winners[self._labels[winners] == label], rest[shared])
        return np.concatenate([winners, self.survivors(np.concatenate([unbeaten, rest[~shared]]))])


def nms(boxes: ArrayLike, scores: ArrayLike, threshold: float, labels: ArrayLike | None = None) -> np.ndarray:
    """Indices of the boxes that survive, best first; equal scores keep their order.

    A box goes when its exact IoU with a better survivor of the same label exceeds `threshold`.
    """
    boxes, scores = as_boxes(boxes), np.asarray(scores, np.float64)
    labels = np.zeros(len(boxes), int) if labels is None else np.asarray(labels)
    if not scores.shape == labels.shape == (len(boxes),):
        raise ValueError(f"{len(boxes)} boxes, but scores are {scores.shape} and labels {labels.shape}")
    order = np.argsort(-scores, kind="stable")
    by_label = order[np.argsort(labels[order], kind="stable")]
    kept = np.zeros(len(boxes), bool)
    kept[by_label[_Suppression(boxes[by_label], labels[by_label], threshold).survivors(np.arange(len(boxes)))]] = True
    return order[kept[order]]
