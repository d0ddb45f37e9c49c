"""Measures every combination of precision, steps, boxes and ensemble rule, over several seeds."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...data.drawing import annotate
from ...data.images import open_image
from ...data.labels import Sample
from ...data.progress import progress
from ...data.sources import absolute
from ...engine.backends.tensorrt import library
from ...engine.bundle import Bundle
from ...engine.detector import Detector
from ...engine.settings import Settings
from ...engine.tiling import representative_tile
from ...errors import DiffdetError
from .. import machine
from ..accuracy import Accuracy, Scorer, unknown_classes, upright
from ..sweeping import sweep as sweep_image
from ..timing import Timing, measure_each

MAX_RUNS = 2000
INT8_ON_RTX = "int8 is never recommended on TensorRT-RTX, where it moves more bytes than fp16"


class Setting(NamedTuple):
    precision: str
    steps: int
    boxes: int
    ensemble: str

    def __str__(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in self._asdict().items())


@dataclass(frozen=True)
class Grid:
    precisions: Sequence[str | None]
    steps: Sequence[int]
    boxes: Sequence[int]
    ensembles: Sequence[str]
    seeds: Sequence[int]

    def runs(self) -> list[dict[str, Any]]:
        """With one step the ensemble rules are the same, so only the first is run."""
        combinations = itertools.product(self.steps, self.boxes, self.seeds, self.ensembles)
        runs = [dict(zip(("steps", "boxes", "seed", "ensemble"), own, strict=True)) for own in combinations]
        return [run for run in runs if run["steps"] != 1 or run["ensemble"] == self.ensembles[0]]


@dataclass(frozen=True)
class Point:
    setting: Setting
    seeds: list[Accuracy]
    latency: Timing

    def values(self, metric: str, name: str | None = None) -> np.ndarray:
        """One for each seed; of one class, or of the mean."""
        return np.array([getattr(own.mean if name is None else own.classes[name], metric) for own in self.seeds])

    def mean(self, metric: str, name: str | None = None) -> float:
        return float(self.values(metric, name).mean())

    def spread(self, metric: str, name: str | None = None) -> float | None:
        """The standard deviation over seeds, which one seed cannot give."""
        return float(self.values(metric, name).std(ddof=1)) if len(self.seeds) > 1 else None


@dataclass
class Sweep:
    about: dict[str, Any]
    metric: str  # by which settings are ranked
    points: list[Point] = field(default_factory=list)
    refinement: list[np.ndarray] = field(default_factory=list)  # one image, drawn after each step
    unadvised: str | None = None  # a precision that is measured, but kept off the front

    def front(self) -> list[Point]:
        """Fastest first, the settings that no faster one matches."""
        front: list[Point] = []
        for point in sorted(self.points, key=lambda point: point.latency.median):
            if point.setting.precision == self.unadvised:
                continue
            if not front or point.mean(self.metric) > front[-1].mean(self.metric):
                front.append(point)
        return front

    def best(self, budget_ms: float | None = None) -> Point | None:
        within = [point for point in self.front() if budget_ms is None or point.latency.median <= budget_ms]
        return within[-1] if within else None


def _typical(samples: Sequence[Sample], settings: Settings) -> tuple[Sample, np.ndarray, int]:
    """Of the images of the median size, the one with the most objects; a tile of it; and its number of tiles."""
    areas = [np.prod(open_image(sample.image, settings.reading).shape) for sample in samples]
    median = sorted(areas)[len(areas) // 2]
    sample = max((s for s, area in zip(samples, areas, strict=True) if area == median), key=lambda s: len(s.boxes))
    tile = representative_tile(open_image(sample.image, settings.reading), settings)
    return sample, np.asarray(tile.pixels), len(tile.place.tiling)


def run(
    model: Path | None,
    backend: str | None,
    samples: Sequence[Sample],
    grid: Grid,
    *,
    dataset: str,
    rule: str = "area",
    metric: str = "map",
    seconds: float = 0.5,
    **scenes: Any,
) -> Sweep:
    """`seconds` go to timing each setting; `scenes` are the options for tiles, bands and levels."""
    bundle, runs = Bundle.open(model), grid.runs()
    if len(runs) * len(grid.precisions) > MAX_RUNS:
        raise DiffdetError(f"this sweep has over {MAX_RUNS} runs for each image; give fewer values or seeds")
    variants = [Settings.of(bundle.manifest, {**run, **scenes, "score": 0}) for run in runs]  # type: ignore[typeddict-item]
    for later in grid.precisions[1:]:
        Detector(model, backend, later).close()  # one that cannot run is refused before the others' work
    unknown = unknown_classes(samples, bundle.manifest.classes)
    samples = upright(samples) if bundle.manifest.upright else samples
    shown, pixels, tiles = _typical(samples, variants[0])
    timed = f"{'a tile, one of ' + str(tiles) + ', of ' if tiles > 1 else ''}{shown.image.name}"
    about = {"dataset": dataset, "images": len(samples), "unknown": unknown, "rule": rule, "seeds": list(grid.seeds)}
    about |= {"timed_on": f"{timed}, {pixels.shape[1]} x {pixels.shape[0]}", "machine": machine.describe()}
    about["folder"] = os.path.relpath(os.path.commonpath([absolute(sample.image).parent for sample in samples]))
    sweep = Sweep({"model": str(model or "built-in"), "family": bundle.manifest.family, **about}, metric)

    precisions = list(grid.precisions)
    for precision in precisions:
        with Detector(model, backend, precision) as detector:
            if (detector.backend, detector.precision) == ("tensorrt", "int8") and library.library().rtx:
                sweep.unadvised, sweep.about["advice"] = "int8", INT8_ON_RTX
                if len(precisions) == 1:
                    precisions.append("fp16")  # so that there is a setting to recommend
            sweep.about |= {"backend": detector.backend, "device": detector.device}
            scorers = [Scorer(detector.classes) for _ in variants]
            for sample in progress(samples, f"sweeping {detector.precision}", len(samples)):
                for scorer, found in zip(scorers, sweep_image(detector, sample.image, variants), strict=True):
                    scorer.add(sample, found)
            seeds: dict[Setting, list[Accuracy]] = {}
            for own, scorer in zip(variants, scorers, strict=True):
                setting = Setting(detector.precision, own.steps, own.boxes, own.ensemble)
                seeds.setdefault(setting, []).append(scorer.result(rule))
            frames = [
                partial(detector, pixels, steps=s.steps, boxes=s.boxes, ensemble=s.ensemble, tile=0) for s in seeds
            ]
            sweep.points += map(Point, seeds, seeds.values(), measure_each(frames, seconds))
            if not sweep.refinement:
                steps = detector.steps(
                    pixels, steps=min(8, max(grid.steps)), boxes=max(grid.boxes), ensemble="last", tile=0
                )
                sweep.refinement = [annotate(pixels, found, 1024) for found in steps]
    return sweep
