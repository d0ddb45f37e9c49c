"""Average precision of detections against labelled images."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..data.labels import Sample
from ..data.progress import progress
from ..data.results import Detections
from ..engine.detector import Detector
from ..engine.sources import Source
from ..errors import DiffdetError, plural
from ..geometry.average_precision import FALSE_ALARM, HIT, IGNORED, assign, average_precision, nearest
from ..geometry.boxes import from_xyxy, to_xyxy

THRESHOLDS = np.arange(50, 100, 5) / 100
METRICS = {"ap50": "AP50", "ap75": "AP75", "map": "mAP"}
COLUMNS = {"ap50": slice(0, 1), "ap75": slice(5, 6), "map": slice(None)}  # the THRESHOLDS that each metric averages
SCORES = tuple(step / 100 for step in range(1, 100))  # the score thresholds that are tried
ALL_AREAS = (0, np.inf)
_SMOOTHING = 0.04  # in units of score; F1 on a few hundred objects is too jagged to take its raw peak


@dataclass(frozen=True)
class ClassAccuracy:
    """The AP of one class, or the mean over classes, in percent."""

    objects: int
    ap50: float
    ap75: float
    map: float  # the mean over IoU 0.5, 0.55, ... 0.95


@dataclass(frozen=True)
class Accuracy:
    """The AP of each class that has objects, under one of `RULES`."""

    rule: str
    classes: dict[str, ClassAccuracy]
    by_hulls: int = 0  # how many labels are upright, and so were matched with the detections' upright hulls

    @property
    def mean(self) -> ClassAccuracy:
        means = {metric: float(np.mean([getattr(c, metric) for c in self.classes.values()])) for metric in METRICS}
        return ClassAccuracy(sum(c.objects for c in self.classes.values()), **means)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self.mean), **asdict(self)}


@dataclass(frozen=True)
class Counts:
    """Detections at one score threshold, matched at an IoU of 0.5."""

    score: float
    objects: int
    hits: int
    false_alarms: int

    @property
    def precision(self) -> float:
        return self.hits / max(1, self.hits + self.false_alarms)

    @property
    def recall(self) -> float:
        return self.hits / max(1, self.objects)

    @property
    def f1(self) -> float:
        return 2 * self.hits / max(1, self.objects + self.hits + self.false_alarms)

    def __str__(self) -> str:
        hits = f"{self.hits} of {plural(self.objects, 'object')} found"
        return f"at the score {self.score:g}: {hits}, {plural(self.false_alarms, 'false alarm')}, F1 {self.f1:.3f}"

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "f1": self.f1}


def table(accuracies: Sequence[Accuracy], titles: Sequence[str]) -> str:
    """Return a text table with several results on one dataset side by side."""
    columns = [[*accuracy.classes.values(), accuracy.mean] for accuracy in accuracies]
    names = [*accuracies[0].classes, "mean"]
    width = max(5, *map(len, names))
    lines = [
        " " * (width + 9) + "".join(f"{title:>25}" for title in titles),
        f"{'class':<{width}}  objects" + "     AP50    AP75     mAP" * len(columns),
    ]
    for name, *row in zip(names, *columns, strict=True):
        figures = "".join(f"{c.ap50:9.2f}{c.ap75:8.2f}{c.map:8.2f}" for c in row)
        lines.append(f"{name:<{width}}  {row[0].objects:7}{figures}")
    by_hulls = accuracies[0].by_hulls
    if by_hulls:
        lines.append(f"{by_hulls} labels are upright, so they were matched with the detections' upright hulls")
    return "\n".join(lines)


def unknown_classes(samples: Sequence[Sample], classes: tuple[str, ...]) -> dict[str, int]:
    """Count the labelled objects of each class that the model lacks. Refuse a dataset that has no other objects."""
    unknown: Counter[str] = Counter()
    scored = 0
    for sample in samples:
        known = sample.labels(classes) >= 0
        unknown.update(sample.names[index] for index in np.flatnonzero(~known))
        scored += int((known & ~sample.difficult).sum())
    if not scored:
        raise DiffdetError(
            f"no labelled object ({', '.join(list(unknown)[:20]) or 'there are none'}) is one of the model's classes "
            f"({', '.join(classes[:20])}); check --model"
        )
    return dict(unknown)


def upright(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples with upright boxes, as a model without angles should detect them."""
    return [replace(sample.as_upright(), upright=np.zeros_like(sample.upright)) for sample in samples]


class Matches(NamedTuple):
    """Detections after matching, which is all that AP needs of them."""

    images: np.ndarray  # (n,) the index of each one's image
    labels: np.ndarray  # (n,)
    scores: np.ndarray  # (n,)
    outcomes: np.ndarray  # (n, len(THRESHOLDS)): HIT, FALSE_ALARM or IGNORED


def comparable_boxes(sample: Sample, detections: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes of the detections and of the objects, as they are to be overlapped.

    An upright label says nothing of its object's angle, so in that image its class is compared by upright hulls.
    """
    if not sample.upright.any():
        return detections.boxes, sample.boxes
    labels = sample.labels(detections.classes)

    def straighten(boxes: np.ndarray, box_labels: np.ndarray) -> np.ndarray:
        return np.where(np.isin(box_labels, labels[sample.upright])[:, None], from_xyxy(to_xyxy(boxes)), boxes)

    return straighten(detections.boxes, detections.labels), straighten(sample.boxes, labels)


class ImageMatch(NamedTuple):
    """How one image's n detections meet its m objects."""

    labels: np.ndarray  # (m,) each object's class, or -1 for one that the detector lacks
    scored: np.ndarray  # (m,) whether the object counts
    nearest: np.ndarray  # (n,) the object of its class that each detection overlaps most
    outcomes: np.ndarray  # (len(THRESHOLDS), n)


def match_image(sample: Sample, detections: Detections, areas: tuple[float, float] = ALL_AREAS) -> ImageMatch:
    """Match one image's detections to its labels. Difficult objects are ignored.

    So are objects and false alarms outside `areas`, a range in square pixels, as in COCO.
    """

    def is_other_size(area: np.ndarray) -> np.ndarray:
        return (area < areas[0]) | (area >= areas[1])

    labels = sample.labels(detections.classes)
    object_areas = sample.boxes[:, 2:4].prod(1) if sample.areas is None else sample.areas
    ignored = sample.difficult | is_other_size(object_areas)
    index, overlap = nearest(*comparable_boxes(sample, detections), (detections.labels, labels))
    outcomes = assign(index, overlap, ignored, THRESHOLDS)
    # LVIS's rule: where a class is not labelled exhaustively, a stray detection may be a real object.
    excused = ~sample.exhaustive(detections.classes)[detections.labels] | is_other_size(
        detections.boxes[:, 2:4].prod(1)
    )
    outcomes[(outcomes == FALSE_ALARM) & excused] = IGNORED
    return ImageMatch(labels, (labels >= 0) & ~ignored, index, outcomes)


class Scorer:
    """Matches detections to labels one image at a time, and keeps only what AP needs. See `match_image`."""

    def __init__(self, classes: tuple[str, ...], areas: tuple[float, float] = ALL_AREAS) -> None:
        self.classes = classes
        self.images = 0
        self._areas = areas
        self._by_hulls = 0
        self._object_labels: list[np.ndarray] = []  # for each image
        self._matches: list[Matches] = []
        self._by_class: list[Matches] | None = None

    def add(self, sample: Sample, detections: Detections) -> None:
        """Match the next image."""
        match = match_image(sample, detections, self._areas)
        images = np.full(len(detections), self.images, np.int32)
        self._matches.append(
            Matches(images, detections.labels.astype(np.int32), detections.scores.copy(), match.outcomes.T)
        )
        self._object_labels.append(match.labels[match.scored])
        self._by_hulls += int((match.scored & sample.upright).sum())
        self._by_class = None
        self.images += 1

    def matches(self) -> list[Matches]:
        """Return each class's matches over all images, best first."""
        if self._by_class is None:
            joined = Matches(*map(np.concatenate, zip(*self._matches, strict=True)))
            order = np.lexsort((-joined.scores, joined.labels))
            starts = np.searchsorted(joined.labels[order], np.arange(1, len(self.classes)))
            self._by_class = [Matches(*(column[rows] for column in joined)) for rows in np.split(order, starts)]
            self._matches = list(self._by_class)  # so that only one copy is kept
        return self._by_class

    def objects(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the image index and the label of every object that counts."""
        counts = [len(labels) for labels in self._object_labels]
        return np.repeat(np.arange(self.images), counts), np.concatenate(self._object_labels)

    def _objects_by_class(self) -> list[int]:
        return np.bincount(self.objects()[1], minlength=len(self.classes)).tolist()

    def result(self, rule: str = "area") -> Accuracy:
        """Return the AP of each class that has objects, under one of `RULES`."""
        classes = {}
        for name, count, matches in zip(self.classes, self._objects_by_class(), self.matches(), strict=True):
            if count:
                ap = [100 * average_precision(matches.scores, column, count, rule) for column in matches.outcomes.T]
                means = {metric: float(np.mean(ap[columns])) for metric, columns in COLUMNS.items()}
                classes[name] = ClassAccuracy(count, **means)
        return Accuracy(rule, classes, self._by_hulls)

    def curve(self, scores: Sequence[float] = SCORES, name: str | None = None) -> list[Counts]:
        """Return the counts at each score threshold, for the named class or for all.

        A detection of a class that the dataset lacks is a false alarm.
        """
        objects, hits, false_alarms = 0, np.zeros(len(scores), int), np.zeros(len(scores), int)
        for class_name, count, matches in zip(self.classes, self._objects_by_class(), self.matches(), strict=True):
            if name is not None and class_name != name:
                continue
            objects += count
            negated = -np.asarray(scores, matches.scores.dtype)
            hits += np.searchsorted(-matches.scores[matches.outcomes[:, 0] == HIT], negated, "right")
            false_alarms += np.searchsorted(-matches.scores[matches.outcomes[:, 0] == FALSE_ALARM], negated, "right")
        rows = zip(scores, hits.tolist(), false_alarms.tolist(), strict=True)
        return [Counts(score, objects, hit_count, alarm_count) for score, hit_count, alarm_count in rows]

    def counts(self, score: float) -> Counts:
        """Return the hits and false alarms of all classes at one score threshold."""
        return self.curve([score])[0]

    def best_score(self) -> float | None:
        """Return the threshold with the best smoothed F1, or None if nothing was found."""
        f1 = np.array([counts.f1 for counts in self.curve()])
        if not f1.any():
            return None
        weights = np.exp(-((np.subtract.outer(SCORES, SCORES) / _SMOOTHING) ** 2) / 2)
        return SCORES[(weights @ f1 / weights.sum(1)).argmax()]


def match_all(
    samples: Sequence[Sample], results: Sequence[Detections], areas: tuple[float, float] = ALL_AREAS
) -> Scorer:
    """Match each sample's detections to its labels."""
    scorer = Scorer(results[0].classes, areas)
    for sample, detections in zip(samples, results, strict=True):
        scorer.add(sample, detections)
    return scorer


def score(samples: Sequence[Sample], results: Sequence[Detections], rules: Sequence[str] = ("area",)) -> list[Accuracy]:
    """Return the AP of each sample's detections under each of the `rules`."""
    scorer = match_all(samples, results)
    return [scorer.result(rule) for rule in rules]


def detect_all(detector: Detector, sources: Sequence[Source], **options: Any) -> Iterator[Detections]:
    """Yield each source's detections at every score, as AP needs them all."""
    with progress(None, f"{detector.backend} {detector.precision}", len(sources)) as bar:
        for _, result in detector.stream(sources, advance=bar.update, **{**options, "score": 0}):
            if isinstance(result, DiffdetError):
                raise result
            yield result
