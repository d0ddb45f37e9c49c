"""Matches detections to labelled objects, and computes average precision (AP)."""

import numpy as np
from numpy.typing import ArrayLike

from .boxes import as_boxes
from .overlap import near_pairs, paired_iou

HIT, FALSE_ALARM, IGNORED = 1, 0, -1
RULES = ("area", "11-point")
Labels = tuple[np.ndarray, np.ndarray]  # the class of each detection, and of each object

# Computed as the VOC and DOTA development kits do, so 0.3, 0.6 and 0.7 are too high by the same rounding error.
_ELEVEN_RECALLS = np.arange(11) * 0.1


def nearest(detections: np.ndarray, objects: np.ndarray, labels: Labels | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each detected box (n, 5), the index of the object (m, 5) that it overlaps most, and their IoU.

    A tie goes to the first object. With `labels`, only objects of the detection's class count.
    """
    detections, objects = as_boxes(detections), as_boxes(objects)
    rows, cols = near_pairs(detections, objects)
    if labels is not None:
        same_class = labels[0][rows] == labels[1][cols]
        rows, cols = rows[same_class], cols[same_class]
    overlaps = paired_iou(detections[rows], objects[cols])
    order = np.lexsort((cols, -overlaps, rows))
    _, first_of_each_row = np.unique(rows[order], return_index=True)
    best = order[first_of_each_row]
    index, overlap = np.zeros(len(detections), int), np.zeros(len(detections))
    index[rows[best]], overlap[rows[best]] = cols[best], overlaps[best]
    return index, overlap


def assign(index: np.ndarray, overlap: np.ndarray, difficult: np.ndarray, thresholds: ArrayLike) -> np.ndarray:
    """Turn the result of `nearest` into HIT, FALSE_ALARM or IGNORED at each IoU threshold: (*thresholds, n).

    As in PASCAL VOC and DOTA, an object goes to the first detection that is nearest to it, and later ones are false
    alarms. Detections of a difficult object are ignored.
    """
    outcomes = np.full((*np.shape(thresholds), len(index)), FALSE_ALARM, np.int8)
    for row, threshold in zip(np.atleast_2d(outcomes), np.ravel(thresholds), strict=True):
        close = np.flatnonzero(overlap >= threshold)
        _, first_of_each_object = np.unique(index[close], return_index=True)
        row[close[first_of_each_object]] = HIT
        row[close[difficult[index[close]]]] = IGNORED
    return outcomes


def match(detections: np.ndarray, objects: np.ndarray, difficult: np.ndarray, thresholds: ArrayLike) -> np.ndarray:
    """Return HIT, FALSE_ALARM or IGNORED for one image's boxes of one class, given best first: (*thresholds, n)."""
    return assign(*nearest(detections, objects), difficult, thresholds)


def average_precision(scores: np.ndarray, outcomes: np.ndarray, objects: int, rule: str = "area") -> float:
    """Return one class's AP, from 0 to 1. `objects` is the number of its objects that are not difficult."""
    ranked = outcomes[np.argsort(-scores, kind="stable")]
    ranks = 1 + np.flatnonzero(ranked[ranked != IGNORED] == HIT)
    return float(weighted_average_precision(np.ones((1, len(ranks))), ranks[None], np.array([objects]), rule)[0])


def weighted_average_precision(hits: np.ndarray, ranks: np.ndarray, objects: np.ndarray, rule: str) -> np.ndarray:
    """Return the AP (m,) of one ranking under m weightings of its detections.

    `hits` (m, n) is the weight of each hit, best first. `ranks` (m, n) is the summed weight of the hits and false
    alarms down to it, and `objects` (m,) that of the labelled objects. The rule "area" integrates the precision
    envelope, and "11-point" takes VOC 2007's mean of it at 11 recalls.
    """
    cumulative_hits = hits.cumsum(1, dtype=hits.dtype)
    precision = cumulative_hits / np.maximum(ranks, 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    objects = np.maximum(objects, 1)
    if rule == "area":
        return (envelope * hits).sum(1) / objects
    recall = cumulative_hits / objects[:, None].astype(float)
    reached = np.stack([(recall < level).sum(1) for level in _ELEVEN_RECALLS], 1)
    return np.take_along_axis(np.pad(envelope, ((0, 0), (0, 1))), reached, 1).mean(1)
