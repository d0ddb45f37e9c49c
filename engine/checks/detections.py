"""Measures how far one run's detections are from another's, where there are no labels.

Sampling is chaotic: the least change reorders the conditional boxes, or moves a box to another pyramid level. So
"chance" is measured too, as what FP32 itself changes when the images change by one grey level. Only what a run
changes beyond that counts against it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...data.results import Detections
from ...geometry.average_precision import nearest

_CONFIDENT_SCORE = 0.3
_MIN_COMPARED = 20  # the score threshold is lowered until the reference has this many detections
_MIN_IOU, _MAX_SCORE_GAP = 0.5, 0.15


class Agreement(NamedTuple):
    """How well two runs on the same images agree."""

    compared: int  # the number of confident detections in both runs together
    changed: int  # how many have no match in the other run: the same class, an IoU of 0.5 and a score within 0.15
    drift: float  # the mean score difference of all that were compared, which is smoother than the count

    @property
    def percent(self) -> float:
        """The percentage of the compared detections that changed."""
        return 100 * self.changed / max(1, self.compared)

    def loss(self, chance: "Agreement") -> float:
        """Return the percentage that changed, less that of `chance` and two standard errors of its count."""
        margin = 200 * math.sqrt(2 * chance.changed + 1) / max(1, chance.compared)
        return max(0.0, self.percent - chance.percent - margin)


def dithered(image: np.ndarray) -> np.ndarray:
    """Return a copy of an 8-bit image with the lowest bit flipped in half of the pixels."""
    return image ^ np.random.default_rng(0).integers(0, 2, (*image.shape[:2], 1), np.uint8)


def _gaps(detections: Detections, other: Detections, threshold: float) -> np.ndarray:
    """Return (n, 2): for each detection above the threshold, 1 - IoU and the score difference to its best match."""
    confident = detections.above(threshold)
    gaps = [np.zeros((0, 2))]
    for label in np.unique(confident.labels):
        in_class, other_in_class = confident.labels == label, other.labels == label
        index, overlap = nearest(confident.boxes[in_class], other.boxes[other_in_class])
        other_scores = np.append(other.scores[other_in_class], 0)  # the 0 lets an empty class be indexed
        matched_scores = np.where(overlap > 0, other_scores[index], 0)
        gaps.append(np.column_stack([1 - overlap, abs(confident.scores[in_class] - matched_scores)]))
    return np.vstack(gaps)


def compare(reference: Sequence[Detections], candidate: Sequence[Detections]) -> Agreement:
    """Compare two runs in both directions. Each has the same images' detections, at a score threshold of 0."""
    scores = np.sort(np.concatenate([detections.scores for detections in reference]))
    threshold = scores[-_MIN_COMPARED:].min(initial=_CONFIDENT_SCORE)
    each_way = []
    for expected, actual in zip(reference, candidate, strict=True):
        each_way.append(_gaps(expected, actual, threshold))
        each_way.append(_gaps(actual, expected, threshold))
    gaps = np.vstack(each_way)
    changed = (gaps[:, 0] > 1 - _MIN_IOU) | (gaps[:, 1] > _MAX_SCORE_GAP)
    return Agreement(len(gaps), int(changed.sum()), float(gaps[:, 1].sum()) / max(1, len(gaps)))
