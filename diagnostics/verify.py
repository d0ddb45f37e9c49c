"""Compares each back end and precision with FP32 on ONNX Runtime, on the same noise."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..benchmarks.accuracy import Accuracy, detect_all, match_all, unknown_classes, upright
from ..benchmarks.bootstrap import Resampled, resample
from ..data.labels import Sample
from ..data.results import Detections
from ..data.simulation import radar_scene
from ..data.sources import find_files
from ..engine import PRECISIONS
from ..engine.backends.selection import runnable
from ..engine.bundle import PROBE, Bundle, BundleAtPrecision
from ..engine.checks import probe, tensors
from ..engine.checks.detections import Agreement, compare, dithered
from ..engine.checks.tensors import INT8_MAP_ERROR, Tolerance, graph_of
from ..engine.detector import Detector
from ..engine.sampling import Job, Pending
from ..engine.sources import Source, load
from ..engine.tiling import TileRunner, representative_tile
from ..errors import DiffdetError, plural
from .noninferiority import BEYOND, UNDECIDED, ApTest, compare_ap50

SEEDS = 3  # fixed beforehand: adding seeds only after a bad result would favour passing
_TENSOR_TILES = 3  # tensors are compared on this many tiles
_CHANCE_IMAGES = 32  # changes by chance are measured on at most this many images
_SIMULATED_SCENES = 6
Tensors = dict[str, np.ndarray]


class Limits(NamedTuple):
    """How far a precision may be from FP32."""

    tensors: Tolerance
    loss: float  # percent of the detections, beyond chance; see `checks.detections`
    ap50: float  # points


LIMITS = {
    "fp32": Limits(Tolerance(0.001, 0.002, 0.002, 0.002), 0.5, 0.1),
    "fp16": Limits(Tolerance(0.02, 0.02, 0.04, 0.04), 1.0, 0.3),
    "bf16": Limits(Tolerance(0.05, 0.05, 0.1, 0.1), 2.0, 0.5),
    # Most boxes lie on background and are small, so a sound INT8 head leaves their third quartile at 0.16 to 0.21.
    "int8": Limits(Tolerance(INT8_MAP_ERROR, 0.35, 0.2, 0.2), 3.0, 1.0),
}


class Inputs(NamedTuple):
    """The images that all back ends are run on. `samples` has their labels, and is empty if they have none."""

    sources: Sequence[Source]
    samples: Sequence[Sample]
    description: str

    @classmethod
    def labelled(cls, samples: list[Sample], bundle: Bundle) -> "Inputs":
        unknown_classes(samples, bundle.manifest.classes)  # raises if the labels do not fit the model
        if bundle.manifest.upright:
            samples = upright(samples)
        description = f"{plural(len(samples), 'labelled image')}; AP50 is the mean of {SEEDS} seeds"
        return cls([sample.image for sample in samples], samples, description)

    @classmethod
    def unlabelled(cls, folder: Path) -> "Inputs":
        paths = find_files([str(folder)])
        return cls(paths, [], plural(len(paths), "image"))

    @classmethod
    def simulated(cls) -> "Inputs":
        scenes = [radar_scene(seed=seed)[0] for seed in range(_SIMULATED_SCENES)]
        return cls(scenes, [], f"{len(scenes)} simulated scenes (--images gives real ones)")


@dataclass
class Measurement:
    """What was measured of one back end at one precision."""

    backend: str
    precision: str
    tensors: dict[str, float] = field(default_factory=dict)  # "graph/output" to its error
    changed: float | None = None  # percent of the detections; for the reference, by chance
    accuracy: Accuracy | None = None  # at the first seed
    ap50: float | None = None  # the mean over the seeds
    ap_test: ApTest | None = None
    failure: str | None = None

    @property
    def is_undecided(self) -> bool:
        """Whether AP was compared, on too few objects to tell if it stays within its limit."""
        return self.ap_test is not None and self.ap_test.verdict == UNDECIDED

    def worst(self, graph: str) -> float | None:
        """Return the largest error among one graph's outputs."""
        return max((error for name, error in self.tensors.items() if name.startswith(graph)), default=None)

    def to_json(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "tensors": {name: error if math.isfinite(error) else None for name, error in self.tensors.items()},
            "accuracy": self.accuracy.to_json() if self.accuracy else None,
            "ap_test": self.ap_test.to_json() if self.ap_test else None,
        }


def candidates(
    bundle: Bundle, backends: Sequence[str] | None, precisions: Sequence[str] | None
) -> list[tuple[str, str]]:
    """Return the (back end, precision) pairs to check: all that run here, or those of them that were asked for.

    By default, the simulator is included only where TensorRT is absent, and INT8 only if the bundle is calibrated.
    """
    offered = runnable()
    if not precisions:
        precisions = [name for name in PRECISIONS if name != "int8" or BundleAtPrecision(bundle, name).folder]
    elif "int8" in precisions:
        BundleAtPrecision(bundle, "int8").graph("head")  # without a calibration, this raises and says how to make one
    names = backends or [name for name in offered if name != "simulator" or not offered["tensorrt"]]
    pairs = []
    for name in names:
        usable = [precision for precision in offered[name] if precision in precisions]
        if backends and not usable:
            raise DiffdetError(f"the back end {name} cannot run {' or '.join(precisions)} here; see 'diffdet doctor'")
        pairs += [(name, precision) for precision in usable]
    return [pair for pair in pairs if pair != ("onnxruntime", "fp32")]  # that one is the reference


def _first_step_outputs(detector: Detector, job: Job, features: Tensors | None = None) -> Tensors:
    """Return the outputs of the backbone and of the first step. If given, the head reads these `features`."""
    sampler = detector.sampler
    with sampler.exclusive():
        return dict(tensors.outputs(sampler.backend.graphs(job.shape), tensors.first_step_inputs(job), features))


def _check_tensors(measurement: Measurement) -> str | None:
    """Return the cause of a failure, which names the first output beyond its limit, or None if there is none."""
    for name, error in measurement.tensors.items():
        graph, output = name.split("/")
        limit = LIMITS[measurement.precision].tensors.of(output)
        if not error <= limit:
            amount = f"off by {error:.3g}, over {limit:g}" if error < np.inf else "not finite, or misshapen"
            return f"the {graph} diverges first: '{output}' is {amount}"
    return None


@dataclass(frozen=True)
class _Dithering:
    """Changes each tile by one grey level on its way to the detector, so chance is measured on the very same tiles."""

    detector: Detector

    def start(self, jobs: Sequence[Job]) -> Pending:
        (job,) = jobs
        return self.detector.sampler.start(Job(list(map(dithered, job.images)), job.settings))


class Reference:
    """The results of FP32 on ONNX Runtime, which must itself reproduce the probe that PyTorch recorded.

    If it does not, `measurement.failure` says why, and nothing can be checked against it.
    """

    def __init__(self, bundle: Bundle, inputs: Inputs, options: dict[str, Any]) -> None:
        self._bundle, self._options = bundle, options
        self._sources, self._samples = inputs.sources, inputs.samples
        self.measurement = Measurement("onnxruntime", "fp32")
        with Detector(bundle.path, "onnxruntime", "fp32") as detector:
            self.measurement.failure = self._probe(detector)
            if self.measurement.failure:
                return
            self._detections = list(detect_all(detector, self._sources, **options))
            self._chance, self._jobs = self._measure_chance(detector)
            self.measurement.changed = self._chance.percent
            self._outputs = [_first_step_outputs(detector, job) for job in self._jobs]
            self._ap = self._measure_ap(self.measurement, detector, self._detections) if self._samples else None

    def _measure_chance(self, detector: Detector) -> tuple[Agreement, list[Job]]:
        """Return what one grey level changes in an even sample of the images, and a few tiles to compare tensors on.

        Both are done in one pass, so that each image is read once.
        """
        settings = detector.settings(**{**self._options, "score": 0})
        stride = math.ceil(len(self._sources) / _CHANCE_IMAGES)
        runner = TileRunner(_Dithering(detector).start, [settings])
        jobs: list[Job] = []
        by_chance = []
        for source in self._sources[::stride]:
            image = load(source, settings.read_options)
            by_chance += runner.detect_one(image)
            if len(jobs) < _TENSOR_TILES:
                tile = representative_tile(image, settings)
                if not tile.is_blank:
                    jobs.append(Job([np.array(tile.pixels)], settings.for_tile(tile.pixels.shape)))
        if not jobs:
            raise DiffdetError("the images are blank, so they can show no difference; give real ones")
        return compare(self._detections[::stride], by_chance), jobs

    def _probe(self, detector: Detector) -> str | None:
        """Return the cause of the reference's failure on the probe, if there is one."""
        with detector.sampler.exclusive():
            for name, error in probe.measure(detector.sampler.backend.graphs(probe.SHAPE), self._bundle.read(PROBE)):
                limit = probe.TOLERANCES["fp32"].of(name)
                if not error <= limit:
                    amount = f"off by {error:.3g}, over {limit:g}"
                    return f"the {graph_of(name)} diverges first: on the probe '{name}' is {amount}"
        return None

    def _tensor_errors(self, detector: Detector) -> dict[str, float]:
        """Return each output's mean error over the tiles, by "graph/output".

        Conditional boxes are left out: they are sorted by score, so rounding reorders them.
        """
        errors: dict[str, list[float]] = defaultdict(list)
        for job, expected in zip(self._jobs, self._outputs, strict=True):
            for name, actual in _first_step_outputs(detector, job, expected).items():
                if name != tensors.CONDITIONS:
                    errors[f"{graph_of(name)}/{name}"].append(tensors.error(name, actual, expected.get(name)))
        return {name: float(np.mean(by_tile)) for name, by_tile in errors.items()}

    def _measure_ap(
        self, measurement: Measurement, detector: Detector, first_detections: Sequence[Detections]
    ) -> Resampled:
        """Record the AP over `SEEDS` seeds in `measurement`. `first_detections` are those of the first seed.

        Rounding reorders the conditional boxes, which moves AP as another seed does. Several seeds even that out.
        """
        scorers = [match_all(self._samples, first_detections)]
        first = detector.settings(**self._options).seed
        for seed in range(first + 1, first + SEEDS):
            detections = list(detect_all(detector, self._sources, **{**self._options, "seed": seed}))
            scorers.append(match_all(self._samples, detections))
        resampled = resample(scorers)
        measurement.accuracy, measurement.ap50 = scorers[0].result(), resampled.interval("ap50").value
        return resampled

    def _check_detections(self, measurement: Measurement, detector: Detector) -> str | None:
        """Compare the detections, and with labels the AP. Return the cause of a failure, if there is one."""
        limits = LIMITS[measurement.precision]
        detections = list(detect_all(detector, self._sources, **self._options))
        agreement = compare(self._detections, detections)
        measurement.changed = agreement.percent
        if self._ap and self.measurement.accuracy:
            ap = self._measure_ap(measurement, detector, detections)
            measurement.ap_test = compare_ap50(self._ap, ap, limits.ap50, self.measurement.accuracy.mean.objects)
            if measurement.ap_test.verdict == BEYOND:
                return str(measurement.ap_test)
        loss = agreement.loss(self._chance)
        if loss > limits.loss:
            return f"{loss:.1f}% of the detections change beyond chance, over {limits.loss:g}%"
        return None

    def check(self, backend: str, precision: str) -> Measurement:
        """Compare one back end and precision with this reference: first its tensors, then its detections."""
        measurement = Measurement(backend, precision)
        try:
            with Detector(self._bundle.path, backend, precision) as detector:
                measurement.tensors = self._tensor_errors(detector)
                measurement.failure = _check_tensors(measurement) or self._check_detections(measurement, detector)
        except DiffdetError as refusal:
            measurement.failure = str(refusal)
        return measurement
