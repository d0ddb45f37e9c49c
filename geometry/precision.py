"""Matching detections to labelled objects, and average precision."""

import numpy as np

from .overlap import iou

HIT, FALSE_ALARM, IGNORED = 1, 0, -1


def judge(found: np.ndarray, objects: np.ndarray, difficult: np.ndarray, threshold: float) -> np.ndarray:
    """HIT, FALSE_ALARM or IGNORED for one image's boxes of one class, given best first.

    As in PASCAL VOC and DOTA, a detection is judged by the object that it overlaps most.
    """
    verdicts = np.full(len(found), FALSE_ALARM)
    if len(objects):
        overlaps = iou(found, objects)
        nearest = overlaps.argmax(1)
        close = np.flatnonzero(overlaps.max(1) >= threshold)
        verdicts[close[np.unique(nearest[close], return_index=True)[1]]] = HIT
        verdicts[close[difficult[nearest[close]]]] = IGNORED
    return verdicts


def average_precision(scores: np.ndarray, verdicts: np.ndarray, objects: int) -> float:
    """The area under the precision envelope, from 0 to 1. `objects` leaves out difficult ones."""
    ranked = verdicts[np.argsort(-scores, kind="stable")]
    hits = ranked[ranked != IGNORED] == HIT
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[hits].sum() / objects)
