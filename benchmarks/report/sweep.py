"""Measures models at every combination of precision, steps, boxes and ensemble rule, over several seeds."""

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.drawing import annotate
from ...data.images import open_image
from ...data.labels import Sample, class_key
from ...data.progress import progress
from ...data.result_files import are_upright, read_results
from ...data.sources import absolute
from ...engine import ENSEMBLES
from ...engine.backends.tensorrt import library
from ...engine.bundle import Manifest, open_model
from ...engine.detector import Detector
from ...engine.settings import Options, Settings
from ...engine.tiling import representative_tile
from ...errors import DiffdetError
from .. import machine
from ..accuracy import Accuracy, Scorer, match_all, unknown_classes, upright
from ..bootstrap import Resampled, resample
from ..provenance import Provenance
from ..sweeping import sweep as sweep_image
from ..timing import Timing, measure_interleaved
from .results import Method, Point, Setting, Sweep

MAX_RUNS = 2000
INT8_ON_RTX = "int8 is never recommended on TensorRT-RTX, where it moves more bytes than fp16"
_MOST_DRAWN_STEPS = 8


class ResultFiles(NamedTuple):
    """Another detector's output on the dataset, and the latency that the user measured for it."""

    name: str
    path: Path
    latency_ms: float


@dataclass(frozen=True)
class Request:
    """What to measure. Empty `steps`, `boxes` and `precisions` stand for each model's defaults."""

    models: Sequence[Path | None] = (None,)  # None is the built-in model
    results: Sequence[ResultFiles] = ()
    class_map: dict[str, str] | None = None  # for the result files
    backend: str | None = None
    precisions: Sequence[str] = ()
    steps: Sequence[int] = ()
    boxes: Sequence[int] = ()
    ensembles: Sequence[str] = ENSEMBLES
    seeds: Sequence[int] = (0, 1, 2)
    scenes: Options = field(default_factory=Options)  # tiles, bands and levels
    upright: bool = False  # score oriented models on upright boxes too
    rule: str = "area"
    metric: str = "map"
    budget_ms: float | None = None
    seconds: float = 10.0  # the most for timing each setting
    command: str | None = None


def runs_of(manifest: Manifest, manifests: Sequence[Manifest], request: Request) -> list[Settings]:
    """Return the runs of one model on each image, where `manifests` are those of all the models.

    A model with fixed steps or boxes keeps them while the others are swept. If no model can take the values that
    were asked for, `Settings` refuses them and says why.
    """
    steps = sorted(set(request.steps)) or ([1, 2, 4] if manifest.timesteps else [1])
    if not manifest.timesteps and any(other.timesteps for other in manifests):
        steps = [1]
    divisors = (1,) if manifest.learnt_boxes else (6, 3, 1)
    boxes = sorted(set(request.boxes) or {max(1, manifest.boxes // divisor) for divisor in divisors})
    if manifest.learnt_boxes and not all(other.learnt_boxes for other in manifests):
        boxes = [manifest.boxes]
    seeds = request.seeds[:1] if manifest.learnt_boxes else request.seeds
    ensembles = sorted(set(request.ensembles))
    if len(steps) * len(boxes) * len(seeds) * len(ensembles) * max(1, len(set(request.precisions))) > MAX_RUNS:
        raise DiffdetError(f"this sweep has over {MAX_RUNS} runs for each image; give fewer values or seeds")
    return [
        Settings.of(
            manifest, {**request.scenes, "steps": step, "boxes": count, "seed": seed, "ensemble": rule, "score": 0}
        )
        for step, count, seed, rule in itertools.product(steps, boxes, seeds, ensembles)
        if step > 1 or rule == ensembles[0]  # with one step the rules are the same
    ]


def _names(request: Request) -> list[str]:
    """Return each model's name: that of its folder, or its whole path if that name is not unique."""
    short = [absolute(model).name if model else "built-in" for model in request.models]
    names = [name if short.count(name) == 1 else str(model) for name, model in zip(short, request.models, strict=True)]
    all_names = [*names, *(files.name for files in request.results)]
    for name in all_names:
        if all_names.count(name) > 1:
            raise DiffdetError(
                f"two detectors are called {name}; give each --model once, and each --results its own name"
            )
    return names


def _labels_for(samples: Sequence[Sample], detects_upright: bool, request: Request) -> tuple[Sequence[Sample], bool]:
    """Return the labels that a detector is scored on, and whether they are all upright."""
    if detects_upright:
        return upright(samples), True
    if request.upright:  # the scorer matches a label that is marked upright with the detections' upright boxes
        return [replace(sample.as_upright(), upright=np.ones_like(sample.upright)) for sample in samples], True
    return samples, all(sample.upright.all() for sample in samples)


def _scored_classes(samples: Sequence[Sample], classes: tuple[str, ...]) -> frozenset[str]:
    labels = np.unique(np.concatenate([sample.labels(classes)[~sample.difficult] for sample in samples]))
    return frozenset(class_key(classes[label]) for label in labels if label >= 0)


def _typical_frame(samples: Sequence[Sample], settings: Settings) -> tuple[np.ndarray, str]:
    """Return the pixels to time, and their description: the fullest image of the median size, or one tile of it."""
    areas = [np.prod(open_image(sample.image, settings.read_options).shape) for sample in samples]
    median = sorted(areas)[len(areas) // 2]
    sample = max((s for s, area in zip(samples, areas, strict=True) if area == median), key=lambda s: len(s.boxes))
    tile = representative_tile(open_image(sample.image, settings.read_options), settings)
    pixels, tiles = np.asarray(tile.pixels), len(tile.origin.tiling)
    part = f"a tile, one of {tiles}, of " if tiles > 1 else ""
    return pixels, f"{part}{sample.image.name}, {pixels.shape[1]} x {pixels.shape[0]}"


def _advice(detector: Detector) -> str | None:
    """Return why this detector's settings must not be recommended, if there is a reason."""
    is_int8_on_rtx = (detector.backend, detector.precision) == ("tensorrt", "int8") and library.library().rtx
    return INT8_ON_RTX if is_int8_on_rtx else None


class _Scored(NamedTuple):
    """A setting whose accuracy is known, and whose latency is still to be measured."""

    model: "_Model"
    detector: Detector
    setting: Setting
    seeds: list[Accuracy]
    resampled: Resampled

    def run_frame(self) -> None:
        _, steps, boxes, ensemble = self.setting
        self.detector(self.model.frame, steps=steps, boxes=boxes, ensemble=ensemble, tile=0)

    def with_latency(self, latency: Timing) -> Point:
        return Point(self.model.method, self.setting, self.seeds, self.resampled, latency, _advice(self.detector))


class _Model:
    """A model, open at each precision until `opened` closes, so that all settings can be timed in the same turns."""

    def __init__(
        self,
        name: str,
        path: Path | None,
        variants: list[Settings],
        samples: Sequence[Sample],
        request: Request,
        opened: ExitStack,
    ) -> None:
        manifest = variants[0].manifest
        unknown = unknown_classes(samples, manifest.classes)
        self._variants, self._rule = variants, request.rule
        self._samples, is_upright = _labels_for(samples, manifest.upright, request)
        precisions = dict.fromkeys(request.precisions) or [None]
        self.detectors = [opened.enter_context(Detector(path, request.backend, precision)) for precision in precisions]
        first = self.detectors[0]
        if all(map(_advice, self.detectors)):  # so that there is a setting to recommend
            self.detectors.append(opened.enter_context(Detector(path, request.backend, "fp16")))
        self.frame, timed_on = _typical_frame(samples, variants[0])
        self.method = Method(
            name=name,
            path=str(path or "built-in"),
            classes=_scored_classes(samples, manifest.classes),
            upright=is_upright,
            unknown=unknown,
            family=manifest.family,
            backend=first.backend,
            device=first.device,
            timed_on=timed_on,
            provenance=Provenance.record(request.command, first.bundle, first.backend),
        )

    def score(self, detector: Detector) -> list[_Scored]:
        scorers = [Scorer(detector.classes) for _ in self._variants]
        for sample in progress(self._samples, f"scoring {detector.precision}", len(self._samples)):
            for scorer, found in zip(scorers, sweep_image(detector, sample.image, self._variants), strict=True):
                scorer.add(sample, found)
        by_setting: dict[Setting, list[Scorer]] = {}
        for variant, scorer in zip(self._variants, scorers, strict=True):
            setting = Setting(detector.precision, variant.steps, variant.boxes, variant.ensemble)
            by_setting.setdefault(setting, []).append(scorer)
        return [
            _Scored(self, detector, setting, [seed.result(self._rule) for seed in seeds], resample(seeds, self._rule))
            for setting, seeds in progress(by_setting.items(), "bootstrapping", len(by_setting), "setting")
        ]

    def draw_steps(self) -> list[np.ndarray]:
        largest = self._variants[-1]
        steps = min(_MOST_DRAWN_STEPS, largest.steps)
        detections = self.detectors[0].steps(self.frame, steps=steps, boxes=largest.boxes, ensemble="last", tile=0)
        return [annotate(self.frame, found, 1024) for found in detections]


def _score_files(files: ResultFiles, samples: Sequence[Sample], classes: tuple[str, ...], request: Request) -> Point:
    """Score result files on the first model's `classes`, so that the two means compare."""
    scored, unknown = _scored_classes(samples, classes), unknown_classes(samples, classes)
    results = read_results(
        files.path, samples, request.class_map, [name for name in classes if class_key(name) in scored]
    )
    labelled, is_upright = _labels_for(samples, are_upright(results), request)
    scorer = match_all(labelled, results)
    method = Method(files.name, str(files.path), scored, is_upright, unknown)
    given = Timing(files.latency_ms, files.latency_ms, files.latency_ms, runs=0)
    return Point(method, None, [scorer.result(request.rule)], resample([scorer], request.rule), given)


def run(samples: Sequence[Sample], dataset: str, request: Request) -> Sweep:
    """Score and time all that `request` names on `samples`, which the report calls `dataset`.

    Raises:
        DiffdetError: before the long work starts, for a model, setting or result file that cannot be used.
    """
    names = _names(request)
    manifests = [open_model(model).manifest for model in request.models]
    variants = [runs_of(manifest, manifests, request) for manifest in manifests]
    with ExitStack() as opened:
        models = [
            _Model(name, path, runs, samples, request, opened)
            for name, path, runs in zip(names, request.models, variants, strict=True)
        ]
        others = [_score_files(files, samples, manifests[0].classes, request) for files in request.results]
        scored = [setting for model in models for detector in model.detectors for setting in model.score(detector)]
        compiles_shapes = any(model.method.backend == "openvino" or model.method.device != "CPU" for model in models)
        timings = measure_interleaved(
            [setting.run_frame for setting in scored], request.seconds, rewarm=compiles_shapes
        )
        points = [setting.with_latency(timing) for setting, timing in zip(scored, timings, strict=True)]
        refinement = models[0].draw_steps()
    return Sweep(
        dataset=dataset,
        folder=os.path.relpath(os.path.commonpath([absolute(sample.image).parent for sample in samples])),
        images=len(samples),
        rule=request.rule,
        seeds=sorted({variant.seed for runs in variants for variant in runs}),
        scenes=dict(request.scenes),
        metric=request.metric,
        budget_ms=request.budget_ms,
        machine=machine.describe(),
        points=[*points, *others],
        refinement=refinement,
    )
