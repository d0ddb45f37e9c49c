"""Average precision of detections against labelled images."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ..data.labels import Sample
from ..data.progress import progress
from ..data.results import Detections
from ..engine.detector import Detector
from ..errors import DiffdetError
from ..geometry.boxes import from_hulls, hulls
from ..geometry.precision import average_precision, judge

THRESHOLDS = np.arange(50, 100, 5) / 100
METRICS = {"ap50": "AP50", "ap75": "AP75", "map": "mAP"}


@dataclass(frozen=True)
class ClassAccuracy:
    objects: int
    ap50: float
    ap75: float
    map: float  # the mean over IoU 0.5, 0.55, ... 0.95


@dataclass(frozen=True)
class Accuracy:
    """In percent. Classes without objects stay out of the mean."""

    rule: str
    classes: dict[str, ClassAccuracy]

    @property
    def mean(self) -> ClassAccuracy:
        means = {metric: float(np.mean([getattr(c, metric) for c in self.classes.values()])) for metric in METRICS}
        return ClassAccuracy(sum(c.objects for c in self.classes.values()), **means)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self.mean), **asdict(self)}


def table(accuracies: Sequence[Accuracy], titles: Sequence[str]) -> str:
    """Results on one dataset, side by side."""
    columns = [[*own.classes.values(), own.mean] for own in accuracies]
    names = [*accuracies[0].classes, "mean"]
    width = max(5, *map(len, names))
    lines = [
        " " * (width + 9) + "".join(f"{title:>25}" for title in titles),
        f"{'class':<{width}}  objects" + "     AP50    AP75     mAP" * len(columns),
    ]
    for name, *row in zip(names, *columns, strict=True):
        figures = "".join(f"{c.ap50:9.2f}{c.ap75:8.2f}{c.map:8.2f}" for c in row)
        lines.append(f"{name:<{width}}  {row[0].objects:7}{figures}")
    return "\n".join(lines)


def unknown_classes(samples: Sequence[Sample], classes: tuple[str, ...]) -> dict[str, int]:
    """Counts the labelled objects of classes that the model lacks. Refuses a dataset that has no others."""
    labels = [sample.labels(classes) for sample in samples]
    unknown = Counter(s.names[i] for s, own in zip(samples, labels, strict=True) for i in np.flatnonzero(own < 0))
    if not any(((own >= 0) & ~sample.difficult).any() for sample, own in zip(samples, labels, strict=True)):
        raise DiffdetError(
            f"no labelled object ({', '.join(list(unknown)[:20]) or 'there are none'}) is one of the model's classes "
            f"({', '.join(classes[:20])}); check --model"
        )
    return dict(unknown)


def upright(samples: Sequence[Sample]) -> list[Sample]:
    """The labels as an upright model should find them."""
    return [replace(sample, boxes=from_hulls(hulls(sample.boxes))) for sample in samples]


class Scorer:
    """Judges images one at a time, and keeps only the verdicts. Difficult objects are ignored."""

    def __init__(self, classes: tuple[str, ...]) -> None:
        self._classes, self._objects = classes, np.zeros(len(classes), int)
        self._judged: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def add(self, sample: Sample, found: Detections) -> None:
        labels = sample.labels(self._classes)
        self._objects += np.bincount(labels[(labels >= 0) & ~sample.difficult], minlength=len(self._classes))
        for label in np.unique(found.labels):
            own, true = found.labels == label, labels == label
            verdicts = judge(found.boxes[own], sample.boxes[true], sample.difficult[true], THRESHOLDS)
            self._judged[label].append((found.scores[own], verdicts))

    def result(self, rule: str = "area") -> Accuracy:
        scored = {}
        for label in np.flatnonzero(self._objects).tolist():
            judged = self._judged[label] or [(np.zeros(0), np.zeros((len(THRESHOLDS), 0)))]
            (scores, verdicts), count = map(np.hstack, zip(*judged, strict=True)), int(self._objects[label])
            each = [100 * average_precision(scores, row, count, rule) for row in verdicts]
            scored[self._classes[label]] = ClassAccuracy(count, each[0], each[5], float(np.mean(each)))
        return Accuracy(rule, scored)


def score(samples: Sequence[Sample], results: Sequence[Detections], rules: Sequence[str] = ("area",)) -> list[Accuracy]:
    scorer = Scorer(results[0].classes)
    for sample, found in zip(samples, results, strict=True):
        scorer.add(sample, found)
    return [scorer.result(rule) for rule in rules]


def detect_all(detector: Detector, sources: Sequence[Any], **options: Any) -> Iterator[Detections]:
    """Every score is kept, as AP needs them all."""
    with progress(None, f"{detector.backend} {detector.precision}", len(sources)) as bar:
        for _, found in detector.stream(sources, advance=bar.update, **{**options, "score": 0}):
            if isinstance(found, DiffdetError):
                raise found
            yield found
