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
from ..geometry.precision import FALSE_ALARM, HIT, IGNORED, average_precision, judge

THRESHOLDS = np.arange(50, 100, 5) / 100
METRICS = {"ap50": "AP50", "ap75": "AP75", "map": "mAP"}
_SCORES = np.arange(1, 100) / 100  # the thresholds that `best_score` tries
_SMOOTHING = 0.04  # of a score: F1 on a few hundred objects is too jagged to take its very peak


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
    by_hulls: int = 0  # objects with upright labels, which the detections' upright hulls were matched with

    @property
    def mean(self) -> ClassAccuracy:
        means = {metric: float(np.mean([getattr(c, metric) for c in self.classes.values()])) for metric in METRICS}
        return ClassAccuracy(sum(c.objects for c in self.classes.values()), **means)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self.mean), **asdict(self)}


@dataclass(frozen=True)
class Counts:
    """Detections at one score threshold, judged at an IoU of 0.5."""

    score: float
    objects: int
    hits: int
    false_alarms: int

    @property
    def f1(self) -> float:
        return 2 * self.hits / max(1, self.objects + self.hits + self.false_alarms)

    def __str__(self) -> str:
        found = f"{self.hits} of {self.objects} objects found"
        return f"at the score {self.score:g}: {found}, {self.false_alarms} false alarms, F1 {self.f1:.3f}"

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "f1": self.f1}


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
    if count := accuracies[0].by_hulls:
        lines.append(f"{count} labels are upright, so they were matched with the detections' upright hulls")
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
    return [replace(sample.as_upright(), upright=np.zeros_like(sample.upright)) for sample in samples]


class Scorer:
    """Judges images one at a time, and keeps only the verdicts. Difficult objects are ignored.

    An upright label says nothing of its object's angle, so its class is judged by upright hulls in that image.
    """

    def __init__(self, classes: tuple[str, ...]) -> None:
        self._classes, self._objects, self._by_hulls = classes, np.zeros(len(classes), int), 0
        self._judged: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)

    def add(self, sample: Sample, found: Detections) -> None:
        labels, exhaustive = sample.labels(self._classes), sample.exhaustive(self._classes)
        scored = (labels >= 0) & ~sample.difficult
        self._objects += np.bincount(labels[scored], minlength=len(self._classes))
        self._by_hulls += int((scored & sample.upright).sum())
        for label in np.unique(found.labels):
            own, true = found.labels == label, labels == label
            boxes, objects = found.boxes[own], sample.boxes[true]
            if sample.upright[true].any():
                boxes, objects = from_hulls(hulls(boxes)), from_hulls(hulls(objects))
            verdicts = judge(boxes, objects, sample.difficult[true], THRESHOLDS)
            if not exhaustive[label]:  # LVIS's rule: it may be an object that nobody was asked to label
                verdicts[verdicts == FALSE_ALARM] = IGNORED
            self._judged[label].append((found.scores[own], verdicts))

    def _verdicts(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """One class's scores (n,), and its verdicts (thresholds, n)."""
        judged = self._judged[label] or [(np.zeros(0), np.zeros((len(THRESHOLDS), 0)))]
        scores, verdicts = zip(*judged, strict=True)
        return np.hstack(scores), np.hstack(verdicts)

    def result(self, rule: str = "area") -> Accuracy:
        scored = {}
        for label in np.flatnonzero(self._objects).tolist():
            (scores, verdicts), count = self._verdicts(label), int(self._objects[label])
            each = [100 * average_precision(scores, row, count, rule) for row in verdicts]
            scored[self._classes[label]] = ClassAccuracy(count, each[0], each[5], float(np.mean(each)))
        return Accuracy(rule, scored, self._by_hulls)

    def counts(self, score: float) -> Counts:
        """Over all classes, so a detection of one that the dataset lacks is a false alarm."""
        judged = [self._verdicts(label) for label in range(len(self._classes))]
        kept = np.hstack([verdicts[0, scores >= score] for scores, verdicts in judged])
        return Counts(score, int(self._objects.sum()), int((kept == HIT).sum()), int((kept == FALSE_ALARM).sum()))

    def best_score(self) -> float | None:
        """The threshold with the best F1, or None if nothing was found."""
        f1 = np.array([self.counts(score).f1 for score in _SCORES])
        weights = np.exp(-(((_SCORES[:, None] - _SCORES) / _SMOOTHING) ** 2) / 2)
        return float(_SCORES[(weights @ f1 / weights.sum(1)).argmax()]) if f1.any() else None


def judge_all(samples: Sequence[Sample], results: Sequence[Detections]) -> Scorer:
    scorer = Scorer(results[0].classes)
    for sample, found in zip(samples, results, strict=True):
        scorer.add(sample, found)
    return scorer


def score(samples: Sequence[Sample], results: Sequence[Detections], rules: Sequence[str] = ("area",)) -> list[Accuracy]:
    scorer = judge_all(samples, results)
    return [scorer.result(rule) for rule in rules]


def detect_all(detector: Detector, sources: Sequence[Any], **options: Any) -> Iterator[Detections]:
    """Every score is kept, as AP needs them all."""
    with progress(None, f"{detector.backend} {detector.precision}", len(sources)) as bar:
        for _, found in detector.stream(sources, advance=bar.update, **{**options, "score": 0}):
            if isinstance(found, DiffdetError):
                raise found
            yield found
