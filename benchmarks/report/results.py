"""What a sweep measured, and how its settings are ranked."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..accuracy import Accuracy
from ..bootstrap import MIN_IMAGES, Interval, Resampled
from ..provenance import Provenance
from ..timing import Timing


class Setting(NamedTuple):
    precision: str
    steps: int
    boxes: int
    ensemble: str

    def __str__(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in self._asdict().items())


@dataclass(frozen=True, eq=False)
class Method:
    """A detector in the report: a model that was run, or another detector's result files."""

    name: str
    path: str
    classes: frozenset[str]  # the keys of the classes in its mean
    upright: bool  # it was scored on upright boxes
    unknown: dict[str, int]  # the labelled objects of each class that it lacks
    # The rest is None for result files.
    family: str | None = None
    backend: str | None = None
    device: str | None = None
    timed_on: str | None = None
    provenance: Provenance | None = None

    def is_like(self, other: "Method") -> bool:
        """Whether the two means measure the same thing."""
        return (self.classes, self.upright) == (other.classes, other.upright)


@dataclass(frozen=True, eq=False)
class Point:
    """One method at one setting. Result files have no setting, and their latency is the user's figure."""

    method: Method
    setting: Setting | None
    seeds: list[Accuracy]
    resampled: Resampled
    latency: Timing
    advice: str | None = None  # why it is measured but never recommended

    def _values(self, metric: str, name: str | None) -> np.ndarray:
        return np.array([getattr(seed.mean if name is None else seed.classes[name], metric) for seed in self.seeds])

    def mean(self, metric: str, name: str | None = None) -> float:
        """Return the mean over seeds, of the named class or of all classes."""
        return float(self._values(metric, name).mean())

    def deviation(self, metric: str, name: str | None = None) -> float | None:
        """Return the standard deviation over seeds, which one seed cannot give."""
        return float(self._values(metric, name).std(ddof=1)) if len(self.seeds) > 1 else None

    def interval(self, metric: str, name: str | None = None) -> Interval:
        return self.resampled.interval(metric, name)

    def minus(self, other: "Point", metric: str) -> Interval:
        """Return the paired difference from another point that was scored on the same classes."""
        return (self.resampled - other.resampled).interval(metric)


@dataclass(frozen=True)
class Sweep:
    """Every point of a report. Methods are ranked together only if they were scored as the first model was."""

    dataset: str
    folder: str  # of the images
    images: int
    rule: str
    seeds: list[int]
    scenes: dict[str, object]  # the options given for tiles, bands and levels
    metric: str  # by which settings are ranked
    budget_ms: float | None
    machine: dict[str, Any]
    points: list[Point]
    refinement: list[np.ndarray]  # one image, drawn after each step of the first model

    @cached_property
    def methods(self) -> list[Method]:
        """The models first, in the order given."""
        return list(dict.fromkeys(point.method for point in self.points))

    @property
    def models(self) -> list[Method]:
        return [method for method in self.methods if method.backend]

    @property
    def has_enough_images(self) -> bool:
        return self.images >= MIN_IMAGES

    def is_real(self, difference: Interval) -> bool:
        return self.has_enough_images and difference.excludes_zero

    def baseline(self, point: Point) -> Point | None:
        """Return the same model, precision and boxes at the fewest steps, or None for such a point itself."""
        return self._baselines.get(point)

    @cached_property
    def _baselines(self) -> dict[Point, Point]:
        by_setting = {(point.method, point.setting): point for point in self.points}
        baselines = {}
        for point in self.points:
            if point.setting is None:
                continue
            settings = [setting for method, setting in by_setting if setting and method is point.method]
            fewest = min(settings, key=lambda setting: setting.steps)
            if point.setting.steps > fewest.steps:
                ensemble = fewest.ensemble if fewest.steps == 1 else point.setting.ensemble  # one step serves both
                baselines[point] = by_setting[
                    point.method, point.setting._replace(steps=fewest.steps, ensemble=ensemble)
                ]
        return baselines

    def gain(self, point: Point, metric: str) -> Interval | None:
        """Return the paired difference from the point's baseline."""
        baseline = self.baseline(point)
        return point.minus(baseline, metric) if baseline else None

    def ranked(self, method: Method | None = None) -> list[Point]:
        """Return the points that may be recommended, fastest first: of one method, or of all like the first."""
        methods = [method] if method else [other for other in self.methods if other.is_like(self.methods[0])]
        points = [point for point in self.points if point.method in methods and not point.advice]
        return sorted(points, key=lambda point: point.latency.median)

    @cached_property
    def front(self) -> list[Point]:
        """The Pareto front, fastest first: the points that are more accurate than every faster one."""
        front: list[Point] = []
        for point in self.ranked():
            if not front or point.mean(self.metric) > front[-1].mean(self.metric):
                front.append(point)
        return front

    def _affordable(self, method: Method | None) -> list[Point]:
        timed_here = [point for point in self.ranked(method) if point.setting]
        return [point for point in timed_here if self.budget_ms is None or point.latency.p90 <= self.budget_ms]

    def most_accurate(self, method: Method | None = None) -> Point | None:
        """Return the setting with the highest mean, of those whose p90 is within the budget."""
        return max(self._affordable(method), key=lambda point: point.mean(self.metric), default=None)

    def best(self, method: Method | None = None) -> Point | None:
        """Return the fastest setting within the budget that is not really worse than the most accurate one."""
        top = self.most_accurate(method)
        if top is None or not self.has_enough_images:
            return top
        return next(point for point in self._affordable(method) if not self.is_real(point.minus(top, self.metric)))
