"""Whether a dataset gives one place two classes, as DOTA does with a soccer field inside a running track."""

from collections.abc import Sequence

import numpy as np

from ..data.labels import Sample
from ..geometry.overlap import near_pairs, paired_iou

_RARE = 0.02  # of a class's objects; so few are slips of labelling or chance


def classes_coincide(samples: Sequence[Sample], classes: Sequence[str], iou: float) -> bool:
    """Whether the objects of some class often overlap one of another class by more than `iou`."""
    objects, covered = np.zeros((2, len(classes)), int)
    for sample in samples:
        labels = sample.labels(classes)
        boxes, labels = sample.boxes[labels >= 0], labels[labels >= 0]
        objects += np.bincount(labels, minlength=len(classes))
        if len(set(labels)) > 1:
            first, second = near_pairs(boxes, boxes)
            close = (labels[first] != labels[second]) & (paired_iou(boxes[first], boxes[second]) > iou)
            covered += np.bincount(labels[np.unique(first[close])], minlength=len(classes))
    return bool((covered > np.maximum(1, _RARE * objects)).any())
