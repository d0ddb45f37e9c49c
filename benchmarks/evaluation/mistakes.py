"""Where a detector goes wrong: confused classes, object sizes, and the images with the most mistakes."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ...data.labels import Sample
from ...data.results import Detections
from ...geometry.average_precision import FALSE_ALARM, HIT, assign, nearest
from ..accuracy import THRESHOLDS, ClassAccuracy, comparable_boxes, match_all, match_image

WORST_IMAGES = 12
_SIDES = (0, 16, 32, 96, np.inf)  # the roots of the areas between size classes: COCO's, and 16 for tiny objects
Confusion = Counter[tuple[str | None, str | None]]  # by labelled and by detected class; None is the background


@dataclass(frozen=True)
class ImageMistakes:
    """One image at one score threshold, matched at an IoU of 0.5."""

    sample: Sample
    detections: Detections
    labels: np.ndarray  # (objects,) indices into `detections.classes`
    scored: np.ndarray  # (objects,) bool; the others are difficult, or of a class that is not scored
    missed: np.ndarray  # (objects,) bool
    hits: np.ndarray  # (detections,) bool
    false_alarms: np.ndarray  # (detections,) bool

    @classmethod
    def of(cls, sample: Sample, detections: Detections) -> "ImageMistakes":
        matched = match_image(sample, detections)
        hits, missed = matched.outcomes[0] == HIT, matched.scored.copy()
        missed[matched.nearest[hits]] = False
        return cls(sample, detections, matched.labels, matched.scored, missed, hits, matched.outcomes[0] == FALSE_ALARM)

    @property
    def count(self) -> int:
        return int(self.missed.sum() + self.false_alarms.sum())

    def confusion(self) -> Confusion:
        """Count pairs of labelled and detected class. A false alarm on a missed object is one confusion, not two."""
        boxes, objects = comparable_boxes(self.sample, self.detections)
        boxes, objects = boxes[self.false_alarms], objects[self.missed]
        detected = self.detections[self.false_alarms].names
        labelled = [self.detections.classes[label] for label in self.labels[self.missed]]
        index, overlap = nearest(boxes, objects)
        on_object = assign(index, overlap, np.zeros(len(objects), bool), THRESHOLDS[0]) == HIT
        taken = set(index[on_object].tolist())

        counts: Confusion = Counter((name, name) for name in self.detections[self.hits].names)
        for name, object_index, is_on_object in zip(detected, index, on_object, strict=True):
            # Two objects of one class may overlap. The rule gives a box to the nearer, so it is no hit on the other.
            if is_on_object and labelled[object_index] == name:
                taken.remove(object_index)
                is_on_object = False
            counts[labelled[object_index] if is_on_object else None, name] += 1
        counts.update((name, None) for object_index, name in enumerate(labelled) if object_index not in taken)
        return counts


def _size_title(low: float, high: float) -> str:
    if not low:
        return f"under {high:g}"
    return f"{low:g} to {high:g}" if high < np.inf else f"{low:g} and over"


class Mistakes:
    """The mistakes in a dataset at one score threshold. AP by size uses every score."""

    def __init__(self, samples: Sequence[Sample], results: Sequence[Detections], score: float) -> None:
        self.score = score
        images = [
            ImageMistakes.of(sample, detections.above(score))
            for sample, detections in zip(samples, results, strict=True)
        ]
        self.confusion: Confusion = Counter()
        for image in images:
            self.confusion.update(image.confusion())
        self.worst = sorted((image for image in images if image.count), key=lambda image: -image.count)[:WORST_IMAGES]
        self.by_size: dict[str, ClassAccuracy] = {}
        for low, high in itertools.pairwise(_SIDES):
            result = match_all(samples, results, (low**2, high**2)).result()
            if result.classes:
                self.by_size[_size_title(low, high)] = result.mean

    def to_json(self) -> dict[str, Any]:
        return {
            "score": self.score,
            "confusion": [
                {"labelled": labelled, "detected": detected, "count": count}
                for (labelled, detected), count in self.confusion.most_common()
            ],
            "by_size": {title: asdict(mean) for title, mean in self.by_size.items()},
            "worst": [
                {
                    "image": str(image.sample.image),
                    "missed": int(image.missed.sum()),
                    "false_alarms": int(image.false_alarms.sum()),
                }
                for image in self.worst
            ],
        }
