"""How far one run's detections are from another's, where there are no labels.

Sampling is chaotic: the least change reorders the conditional boxes, or moves a box to another pyramid level.
So a run is held only to what it changes beyond FP32 itself, on images that differ by one grey level.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...data.results import Detections
from ...geometry.average_precision import nearest

_CONFIDENT = 0.3
_FEWEST = 20  # detections judged; the threshold falls until there are as many
_IOU, _SCORE_GAP = 0.5, 0.15


class Agreement(NamedTuple):
    judged: int  # the confident detections of both runs
    changed: int  # those that the other run lacks, by class, an IoU of 0.5 and a score within 0.15
    drift: float  # their mean score difference, which is smoother

    @property
    def percent(self) -> float:
        return 100 * self.changed / max(1, self.judged)

    def loss(self, chance: "Agreement") -> float:
        """The percentage changed, less that of `chance` and two standard errors of its count."""
        margin = 200 * math.sqrt(2 * chance.changed + 1) / max(1, chance.judged)
        return max(0.0, self.percent - chance.percent - margin)


def dithered(image: np.ndarray) -> np.ndarray:
    """An 8-bit image with its lowest bit changed in half of the pixels."""
    return image ^ np.random.default_rng(0).integers(0, 2, (*image.shape[:2], 1), np.uint8)


def _gaps(found: Detections, other: Detections, floor: float) -> np.ndarray:
    """For each confident detection, 1 - IoU and the score difference to its nearest counterpart: (n, 2)."""
    found, gaps = found.above(floor), [np.zeros((0, 2))]
    for label in np.unique(found.labels):
        own, same_class = found.labels == label, other.labels == label
        index, overlap = nearest(found.boxes[own], other.boxes[same_class])
        scores = np.where(overlap > 0, np.append(other.scores[same_class], 0)[index], 0)
        gaps.append(np.column_stack([1 - overlap, abs(found.scores[own] - scores)]))
    return np.vstack(gaps)


def compare(reference: Sequence[Detections], candidate: Sequence[Detections]) -> Agreement:
    """Both are the same images' detections at a score of 0."""
    floor = np.sort(np.concatenate([found.scores for found in reference]))[-_FEWEST:].min(initial=_CONFIDENT)
    pairs = list(zip(reference, candidate, strict=True))
    gaps = np.vstack([_gaps(*order, floor) for pair in pairs for order in (pair, pair[::-1])])
    changed = int((gaps > [1 - _IOU, _SCORE_GAP]).any(1).sum())
    return Agreement(len(gaps), changed, float(gaps[:, 1].sum()) / max(1, len(gaps)))
