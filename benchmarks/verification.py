"""Compares each back end and precision with FP32 on ONNX Runtime, on the same noise."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..data.labels import Sample
from ..engine import PRECISIONS
from ..engine.backends.selection import runnable
from ..engine.bundle import PROBE, Bundle, Variant
from ..engine.checks import probe, tensors
from ..engine.checks.detections import compare, dithered
from ..engine.checks.tensors import INT8_MAP_ERROR, Tolerance, graph_of
from ..engine.detector import Detector
from ..engine.sampling import Job, Pending
from ..engine.sources import load
from ..engine.tiling import TileRunner, representative_tile
from ..errors import DiffdetError
from .accuracy import Accuracy, detect_all, score

_TENSOR_IMAGES, _CHANCE_IMAGES, _SEEDS = 3, 32, 3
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
class Verdict:
    backend: str
    precision: str
    tensors: dict[str, float] = field(default_factory=dict)  # "graph/output" to its error
    changed: float | None = None  # percent of the detections; for the reference, by chance
    accuracy: Accuracy | None = None
    falls: list[float] = field(default_factory=list)  # in AP50, for each seed that was run
    failure: str | None = None

    def worst(self, graph: str) -> float | None:
        return max((error for name, error in self.tensors.items() if name.startswith(graph)), default=None)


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
    if idle := [name for name in backends or () if name not in dict(pairs)]:
        raise DiffdetError(f"the back end {idle[0]} cannot run {' or '.join(wanted)} here; see 'diffdet doctor'")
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
        self, bundle: Bundle, sources: Sequence[Any], samples: Sequence[Sample], options: dict[str, Any]
    ) -> None:
        self._bundle, self._sources, self._samples, self._options = bundle, sources, samples, options
        self.verdict = Verdict("onnxruntime", "fp32")
        with Detector(bundle.path, "onnxruntime", "fp32") as detector:
            self.verdict.failure = self._probe(detector)
            if self.verdict.failure:
                return
            self._found = list(detect_all(detector, sources, **options))
            settings = detector.settings(**{**options, "score": 0})
            stride = -(-len(sources) // _CHANCE_IMAGES)
            shaken = TileRunner(_Dithering(detector).start, [settings])
            self._jobs: list[Job] = []
            by_chance = []
            for source in sources[::stride]:
                image = load(source, settings.reading)
                by_chance += shaken.detect_one(image)
                if len(self._jobs) < _TENSOR_IMAGES and not (tile := representative_tile(image, settings)).is_blank:
                    self._jobs.append(Job([np.array(tile.pixels)], settings.for_tile(tile.pixels.shape)))
            if not self._jobs:
                raise DiffdetError("the images are blank, so they can show no difference; give real ones")
            self._chance = compare(self._found[::stride], by_chance)
            self.verdict.changed = self._chance.percent
            self._tensors = [_tensors(detector, job) for job in self._jobs]
        self.verdict.accuracy = score(samples, self._found)[0] if samples else None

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

    def _further_falls(self, detector: Detector) -> list[float]:
        """Rounding reorders the conditional boxes, which moves AP as another seed does. More seeds even it out."""

        def ap50(own: Detector, seed: int) -> float:
            found = list(detect_all(own, self._sources, **{**self._options, "seed": seed}))
            return score(self._samples, found)[0].mean.ap50

        first = detector.settings(**self._options).seed
        with Detector(self._bundle.path, "onnxruntime", "fp32") as reference:
            return [ap50(reference, seed) - ap50(detector, seed) for seed in range(first + 1, first + _SEEDS)]

    def _judge(self, verdict: Verdict, detector: Detector) -> str | None:
        limits, found = LIMITS[verdict.precision], list(detect_all(detector, self._sources, **self._options))
        agreement = compare(self._found, found)
        verdict.changed = agreement.percent
        if self.verdict.accuracy:
            verdict.accuracy = score(self._samples, found)[0]
            verdict.falls = [self.verdict.accuracy.mean.ap50 - verdict.accuracy.mean.ap50]
            if verdict.falls[0] > limits.ap50:
                verdict.falls += self._further_falls(detector)
            if (fall := np.mean(verdict.falls)) > limits.ap50:
                return f"AP50 falls by {fall:.2f} in the mean of {_SEEDS} seeds, over {limits.ap50:g}"
        if (loss := agreement.loss(self._chance)) > limits.loss:
            return f"{loss:.1f}% of the detections change beyond chance, over {limits.loss:g}%"
        return None

    def check(self, backend: str, precision: str) -> Verdict:
        verdict = Verdict(backend, precision)
        try:
            with Detector(self._bundle.path, backend, precision) as detector:
                verdict.tensors = self._differences(detector)
                for name, error in verdict.tensors.items():
                    graph, output = name.split("/")
                    if error <= (limit := LIMITS[precision].tensors.of(output)):
                        continue
                    amount = f"off by {error:.3g}, over {limit:g}" if error < np.inf else "not finite, or misshapen"
                    verdict.failure = f"the {graph} diverges first: '{output}' is {amount}"
                    return verdict
                verdict.failure = self._judge(verdict, detector)
        except DiffdetError as refusal:
            verdict.failure = str(refusal)
        return verdict
