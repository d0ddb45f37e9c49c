"""Average precision of a detector on labelled images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from ..data.labels import Sample
from ..data.results import Detections
from ..engine.detector import Detector
from ..errors import DiffdetError
from ..geometry.precision import average_precision, judge


@dataclass(frozen=True)
class ClassAccuracy:
    objects: int
    ap50: float
    ap75: float


@dataclass(frozen=True)
class Accuracy:
    """In percent, by the area rule. Classes without objects stay out of the means."""

    classes: dict[str, ClassAccuracy]
    unknown: dict[str, int]  # labelled objects of classes that the model lacks

    @property
    def ap50(self) -> float:
        return float(np.mean([c.ap50 for c in self.classes.values()]))

    @property
    def ap75(self) -> float:
        return float(np.mean([c.ap75 for c in self.classes.values()]))

    def __str__(self) -> str:
        total = ClassAccuracy(sum(c.objects for c in self.classes.values()), self.ap50, self.ap75)
        rows = [*self.classes.items(), ("mean", total)]
        width = max(5, *(len(name) for name, _ in rows))
        lines = [f"{'class':<{width}}  objects    AP50    AP75  (area rule)"]
        lines += [f"{name:<{width}}  {c.objects:7}  {c.ap50:6.2f}  {c.ap75:6.2f}" for name, c in rows]
        if self.unknown:
            lines.append(
                "not scored, as the model lacks them: " + ", ".join(f"{k} ({n})" for k, n in self.unknown.items())
            )
        return "\n".join(lines)


def score(samples: Sequence[Sample], results: Sequence[Detections], classes: tuple[str, ...]) -> Accuracy:
    """Score each image's detections against its labels, ignoring difficult objects."""
    labels = [sample.labels(classes) for sample in samples]
    scored = {}
    for label, name in enumerate(classes):
        truths = [(s.boxes[own == label], s.difficult[own == label]) for s, own in zip(samples, labels, strict=True)]
        if objects := sum(int((~difficult).sum()) for _, difficult in truths):
            scores = np.concatenate([found.scores[found.labels == label] for found in results])
            boxes = [found.boxes[found.labels == label] for found in results]
            verdicts = (
                np.concatenate([judge(found, *truth, threshold) for found, truth in zip(boxes, truths, strict=True)])
                for threshold in (0.5, 0.75)
            )
            scored[name] = ClassAccuracy(objects, *(100 * average_precision(scores, v, objects) for v in verdicts))
    known = {name.lower() for name in classes}
    return Accuracy(scored, dict(Counter(name for s in samples for name in s.names if name not in known)))


def evaluate(detector: Detector, samples: Sequence[Sample], **sampling: Any) -> Accuracy:
    """Run `detector` over the samples, keeping every score, and measure it."""
    if not any(((s.labels(detector.classes) >= 0) & ~s.difficult).any() for s in samples):
        raise DiffdetError(
            f"no labelled object is one of the model's classes ({', '.join(detector.classes)}); check --model"
        )
    results = []
    stream = detector.stream([sample.image for sample in samples], score=0, **sampling)
    for _, found in tqdm(stream, total=len(samples), disable=None, leave=False):
        if isinstance(found, DiffdetError):
            raise found
        results.append(found)
    return score(samples, results, detector.classes)
