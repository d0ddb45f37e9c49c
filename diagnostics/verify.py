"""Compares each back end and precision with FP32 on ONNX Runtime, on the same noise."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..benchmarks.accuracy import Accuracy, detect_all, match_all
from ..benchmarks.bootstrap import Resampled, resample
from ..data.labels import Sample
from ..data.results import Detections
from ..engine import PRECISIONS
from ..engine.backends.selection import runnable
from ..engine.bundle import PROBE, Bundle, Variant
from ..engine.checks import probe, tensors
from ..engine.checks.detections import compare, dithered
from ..engine.checks.tensors import INT8_MAP_ERROR, Tolerance, graph_of
from ..engine.detector import Detector
from ..engine.sampling import Job, Pending
from ..engine.sources import Source, load
from ..engine.tiling import TileRunner, representative_tile
from ..errors import DiffdetError
from .noninferiority import BEYOND, ApTest, compare_ap50

SEEDS = 3  # fixed beforehand: adding seeds only after a bad result would favour passing
_TENSOR_IMAGES, _CHANCE_IMAGES = 3, 32
Tensors = dict[str, np.ndarray]


class Limits(NamedTuple):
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


@dataclass
class Outcome:
    """What was measured of one back end at one precision."""

    backend: str
    precision: str
    tensors: dict[str, float] = field(default_factory=dict)  # "graph/output" to its error
    changed: float | None = None  # percent of the detections; for the reference, by chance
    accuracy: Accuracy | None = None  # at the first seed
    ap50: float | None = None  # the mean over the seeds
    ap_test: ApTest | None = None
    failure: str | None = None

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
    """All that runs here, or the part of it that was asked for. The simulator stands in where TensorRT is absent."""
    offered = runnable()
    if precisions and "int8" in precisions:
        Variant(bundle, "int8").graph("head")  # says how to calibrate
    wanted = precisions or [name for name in PRECISIONS if name != "int8" or Variant(bundle, name).folder]
    names = backends or [name for name in offered if name != "simulator" or not offered["tensorrt"]]
    pairs = [(name, precision) for name in names for precision in offered[name] if precision in wanted]
    for name in backends or ():
        if name not in dict(pairs):
            raise DiffdetError(f"the back end {name} cannot run {' or '.join(wanted)} here; see 'diffdet doctor'")
    return [pair for pair in pairs if pair != ("onnxruntime", "fp32")]


def _tensors(detector: Detector, job: Job, features: Tensors | None = None) -> Tensors:
    sampler = detector.sampler
    with sampler.turn():
        return dict(tensors.outputs(sampler.backend.graphs(job.shape), tensors.first_step_inputs(job), features))


@dataclass(frozen=True)
class _Dithering:
    """Changes each tile by one grey level on its way to the detector, so chance is measured on the very same tiles."""

    detector: Detector

    def start(self, jobs: Sequence[Job]) -> Pending:
        (job,) = jobs
        return self.detector.sampler.start(Job(list(map(dithered, job.images)), job.settings))


class Reference:
    """FP32 on ONNX Runtime, itself checked against the probe that PyTorch recorded at export."""

    def __init__(
        self, bundle: Bundle, sources: Sequence[Source], samples: Sequence[Sample], options: dict[str, Any]
    ) -> None:
        self._bundle, self._sources, self._samples, self._options = bundle, sources, samples, options
        self.outcome = Outcome("onnxruntime", "fp32")
        with Detector(bundle.path, "onnxruntime", "fp32") as detector:
            self.outcome.failure = self._probe(detector)
            if self.outcome.failure:
                return
            self._found = list(detect_all(detector, sources, **options))
            settings = detector.settings(**{**options, "score": 0})
            stride = -(-len(sources) // _CHANCE_IMAGES)
            dithering = TileRunner(_Dithering(detector).start, [settings])
            self._jobs: list[Job] = []
            by_chance = []
            for source in sources[::stride]:
                image = load(source, settings.read_options)
                by_chance += dithering.detect_one(image)
                if len(self._jobs) == _TENSOR_IMAGES:
                    continue
                tile = representative_tile(image, settings)
                if not tile.is_blank:
                    self._jobs.append(Job([np.array(tile.pixels)], settings.for_tile(tile.pixels.shape)))
            if not self._jobs:
                raise DiffdetError("the images are blank, so they can show no difference; give real ones")
            self._chance = compare(self._found[::stride], by_chance)
            self.outcome.changed = self._chance.percent
            self._tensors = [_tensors(detector, job) for job in self._jobs]
            self._ap = self._measure_ap(self.outcome, detector, self._found) if samples else None

    def _probe(self, detector: Detector) -> str | None:
        with detector.sampler.turn():
            for name, error in probe.measure(detector.sampler.backend.graphs(probe.SHAPE), self._bundle.read(PROBE)):
                limit = probe.TOLERANCES["fp32"].of(name)
                if not error <= limit:
                    amount = f"off by {error:.3g}, over {limit:g}"
                    return f"the {graph_of(name)} diverges first: on the probe '{name}' is {amount}"
        return None

    def _differences(self, detector: Detector) -> dict[str, float]:
        """Conditional boxes are left to the detections: they are sorted by score, so rounding reorders them."""
        errors: dict[str, list[float]] = {}
        for job, wanted in zip(self._jobs, self._tensors, strict=True):
            for name, got in _tensors(detector, job, wanted).items():
                if name != tensors.CONDITIONS:
                    errors.setdefault(f"{graph_of(name)}/{name}", []).append(tensors.error(name, got, wanted.get(name)))
        return {name: float(np.mean(each)) for name, each in errors.items()}

    def _measure_ap(self, outcome: Outcome, detector: Detector, first_found: Sequence[Detections]) -> Resampled:
        """Record the AP over `SEEDS` seeds in `outcome`. `first_found` are the detections at the first seed.

        Rounding reorders the conditional boxes, which moves AP as another seed does. Several seeds even that out.
        """
        scorers = [match_all(self._samples, first_found)]
        first = detector.settings(**self._options).seed
        for seed in range(first + 1, first + SEEDS):
            found = list(detect_all(detector, self._sources, **{**self._options, "seed": seed}))
            scorers.append(match_all(self._samples, found))
        resampled = resample(scorers)
        outcome.accuracy, outcome.ap50 = scorers[0].result(), resampled.interval("ap50").value
        return resampled

    def _check_detections(self, outcome: Outcome, detector: Detector) -> str | None:
        """Return the cause of a failure, if there is one."""
        limits = LIMITS[outcome.precision]
        found = list(detect_all(detector, self._sources, **self._options))
        agreement = compare(self._found, found)
        outcome.changed = agreement.percent
        if self._ap and self.outcome.accuracy:
            ap = self._measure_ap(outcome, detector, found)
            outcome.ap_test = compare_ap50(self._ap, ap, limits.ap50, self.outcome.accuracy.mean.objects)
            if outcome.ap_test.verdict == BEYOND:
                return str(outcome.ap_test)
        loss = agreement.loss(self._chance)
        if loss > limits.loss:
            return f"{loss:.1f}% of the detections change beyond chance, over {limits.loss:g}%"
        return None

    def check(self, backend: str, precision: str) -> Outcome:
        """Compare one back end and precision with this reference: first its tensors, then its detections."""
        outcome = Outcome(backend, precision)
        try:
            with Detector(self._bundle.path, backend, precision) as detector:
                outcome.tensors = self._differences(detector)
                for name, error in outcome.tensors.items():
                    graph, output = name.split("/")
                    limit = LIMITS[precision].tensors.of(output)
                    if error <= limit:
                        continue
                    amount = f"off by {error:.3g}, over {limit:g}" if error < np.inf else "not finite, or misshapen"
                    outcome.failure = f"the {graph} diverges first: '{output}' is {amount}"
                    return outcome
                outcome.failure = self._check_detections(outcome, detector)
        except DiffdetError as refusal:
            outcome.failure = str(refusal)
        return outcome
