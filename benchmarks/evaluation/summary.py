"""One detector's figures on one dataset, as text and as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...data.labels import Sample
from ...data.result_files import Renaming, are_upright, read_results
from ...data.results import Detections
from ...engine.detector import Detector
from ...errors import plural
from ...geometry.average_precision import RULES
from .. import accuracy
from ..accuracy import METRICS
from ..bootstrap import MIN_IMAGES, resample
from ..provenance import Provenance


@dataclass(frozen=True)
class Predictions:
    """A detector's output for each sample, and where it came from."""

    results: list[Detections]
    upright: bool  # whether the detector gives only upright boxes
    score: float | None  # its default threshold, if it has one
    description: str
    settings: dict[str, Any]  # for JSON
    provenance: Provenance

    @classmethod
    def from_files(
        cls,
        path: Path,
        samples: Sequence[Sample],
        class_map: Mapping[str, str],
        classes: Sequence[str] | None,
        command: str | None = None,
    ) -> "Predictions":
        """Read result files. See `read_results`."""
        results = read_results(path, samples, class_map, classes)
        description = f"{plural(sum(map(len, results)), 'detection')} from {path}"
        return cls(results, are_upright(results), None, description, {"results": str(path)}, Provenance.record(command))

    @classmethod
    def from_model(
        cls,
        detector: Detector,
        samples: Sequence[Sample],
        renaming: Renaming,
        options: Mapping[str, Any],
        command: str | None = None,
    ) -> "Predictions":
        """Run a detector on every sample, with the `options` of a call to it."""
        settings = detector.settings(**options)
        accuracy.unknown_classes(samples, renaming.classes)  # refuses the wrong model before the work
        detections = accuracy.detect_all(detector, [sample.image for sample in samples], **options)
        used = {name: getattr(settings, name) for name in ("steps", "boxes", "seed", "ensemble", "scale")}
        used.update(nms=settings.manifest.nms, backend=detector.backend, precision=detector.precision)
        results = [renaming.apply(of_image) for of_image in detections]
        provenance = Provenance.record(command, detector.bundle, detector.backend)
        return cls(results, settings.manifest.upright, settings.score, f"{detector}; {settings}", used, provenance)


class Evaluation:
    """Scores predictions against labels. `score` is a threshold to count at, in place of the detector's default."""

    def __init__(self, samples: Sequence[Sample], predictions: Predictions, score: float | None = None) -> None:
        self.predictions = predictions
        self.samples = accuracy.upright(samples) if predictions.upright else samples
        self.unknown = accuracy.unknown_classes(samples, predictions.results[0].classes)
        self.scorer = accuracy.match_all(self.samples, predictions.results)
        self.accuracy = {rule: self.scorer.result(rule) for rule in RULES}
        self.resampled = {rule: resample([self.scorer], rule) for rule in RULES if len(samples) >= MIN_IMAGES}
        counted_at = predictions.score if score is None else score
        self.counts = None if counted_at is None else self.scorer.counts(counted_at)
        best_score = self.scorer.best_score()
        self.best = None if best_score is None else self.scorer.counts(best_score)
        # Mistakes are shown at the score that was asked for, and otherwise at the best.
        self.shown_score = next(value for value in (score, best_score, predictions.score, 0.5) if value is not None)
        self.coco = None
        if predictions.upright:
            from ..coco import coco_figures  # it loads pycocotools

            self.coco = coco_figures(self.samples, predictions.results)

    def figure(self, metric: str, name: str | None = None, rule: str = "area") -> str:
        """Format the AP of the named class or of the mean, with its interval if there is one."""
        if self.resampled:
            return format(self.resampled[rule].interval(metric, name), ".1f")
        result = self.accuracy[rule]
        return format(getattr(result.mean if name is None else result.classes[name], metric), ".1f")

    def means(self, rule: str = "area") -> str:
        return ", ".join(f"{title} {self.figure(metric, rule=rule)}" for metric, title in METRICS.items())

    def notes(self) -> list[str]:
        """Return what a reader must know of how the figures came about."""
        notes = []
        if not self.resampled:
            notes.append(f"no confidence intervals: they need at least {MIN_IMAGES} images")
        if self.coco:
            notes.append("the detections are upright, so they were matched with the labels' upright hulls")
            figures = (f"{name} {value:.2f}" for name, value in self.coco.items() if value is not None)
            notes.append("COCO protocol: " + ", ".join(figures))
        if self.unknown:
            left_out = (f"{name} ({count})" for name, count in self.unknown.items())
            notes.append("not scored, as the detector lacks them or --classes omits them: " + ", ".join(left_out))
        return notes

    def __str__(self) -> str:
        lines = [
            f"{plural(len(self.samples), 'image')}; {self.predictions.description}",
            accuracy.table(list(self.accuracy.values()), [f"{rule} rule" for rule in self.accuracy]),
            *(f"95% intervals, {rule} rule: {self.means(rule)}" for rule in self.resampled),
        ]
        if self.counts:
            lines.append(str(self.counts))
        if self.best:
            lines.append(f"best threshold, by smoothed F1, {self.best}")
        return "\n".join([*lines, *self.notes()])

    def _rule_json(self, rule: str) -> dict[str, Any]:
        content = self.accuracy[rule].to_json()
        if self.resampled:
            for name, figures in [(None, content), *content["classes"].items()]:
                figures["intervals"] = {metric: self.resampled[rule].interval(metric, name)[1:] for metric in METRICS}
        return content

    def to_json(self) -> dict[str, Any]:
        return {
            "images": len(self.samples),
            **self.predictions.settings,
            **self._rule_json("area"),
            "11-point": self._rule_json("11-point"),
            "unknown": self.unknown,
            "counts": self.counts.to_json() if self.counts else None,
            "best": self.best.to_json() if self.best else None,
            **({"coco": self.coco} if self.coco else {}),
        }
