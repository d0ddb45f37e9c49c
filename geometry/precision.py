"""Matching detections to labelled objects, and average precision."""

import numpy as np
from numpy.typing import ArrayLike

from .boxes import as_boxes
from .overlap import near_pairs, paired_iou

HIT, FALSE_ALARM, IGNORED = 1, 0, -1
RULES = ("area", "11-point")


def nearest(found: np.ndarray, objects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each box, the object that it overlaps most (the first of equals), and their IoU."""
    found, objects = as_boxes(found), as_boxes(objects)
    rows, cols = near_pairs(found, objects)
    overlaps = paired_iou(found[rows], objects[cols])
    order = np.lexsort((cols, -overlaps, rows))
    best = order[np.unique(rows[order], return_index=True)[1]]
    index, overlap = np.zeros(len(found), int), np.zeros(len(found))
    index[rows[best]], overlap[rows[best]] = cols[best], overlaps[best]
    return index, overlap


def judge(found: np.ndarray, objects: np.ndarray, difficult: np.ndarray, thresholds: ArrayLike) -> np.ndarray:
    """HIT, FALSE_ALARM or IGNORED for one image's boxes of one class, given best first: (*thresholds, n).

    As in PASCAL VOC and DOTA, a detection is judged by the object that it overlaps most.
    """
    index, overlap = nearest(found, objects)
    verdicts = np.full((*np.shape(thresholds), len(found)), FALSE_ALARM, np.int8)
    for row, threshold in zip(np.atleast_2d(verdicts), np.ravel(thresholds), strict=True):
        close = np.flatnonzero(overlap >= threshold)
        row[close[np.unique(index[close], return_index=True)[1]]] = HIT
        row[close[difficult[index[close]]]] = IGNORED
    return verdicts


def average_precision(scores: np.ndarray, verdicts: np.ndarray, objects: int, rule: str = "area") -> float:
    """From 0 to 1: the area under the precision envelope, or VOC 2007's mean of it at 11 recalls.

    `objects` leaves out difficult ones.
    """
    ranked = verdicts[np.argsort(-scores, kind="stable")]
    hits = ranked[ranked != IGNORED] == HIT
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    if rule == "area":
        return float(envelope[hits].sum() / objects)
    # The recalls are the development kits' own, whose 0.3, 0.6 and 0.7 are a rounding error too high.
    reached = np.searchsorted(hits.cumsum() / objects, np.arange(11) * 0.1)
    return float(np.append(envelope, 0)[reached].mean())
