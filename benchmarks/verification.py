"""Compares each back end and precision with FP32 on ONNX Runtime, on the same noise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from ..data.labels import Sample
from ..engine import PRECISIONS, probe
from ..engine.agreement import INT8_MAP_ERROR, compare, dithered
from ..engine.bundle import PROBE, Bundle
from ..engine.calibrated import Variant
from ..engine.detector import Detector
from ..engine.sampling import Job
from ..engine.selection import runnable
from ..engine.settings import AS_IT_IS
from ..engine.sources import load
from ..errors import DiffdetError
from ..geometry.boxes import hulls
from .accuracy import Accuracy, detect_all, score

_TENSOR_IMAGES, _CHANCE_IMAGES, _SEEDS = 3, 32, 3
Tensors = dict[str, np.ndarray]


class Tolerance(NamedTuple):
    backbone: float  # each output's mean error, over the spread of its FP32 values
    head: float  # likewise
    loss: float  # percent of the detections, beyond chance; see `agreement`
    ap50: float  # points


TOLERANCES = {
    "fp32": Tolerance(0.002, 0.002, 0.5, 0.1),
    "fp16": Tolerance(0.02, 0.02, 1.0, 0.3),
    "int8": Tolerance(INT8_MAP_ERROR, 0.08, 3.0, 1.0),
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


def _tensors(detector: Detector, job: Job, given: Mapping[str, np.ndarray] | None) -> dict[str, Tensors]:
    """Each graph's outputs. The head reads the `given` features, so that its errors are its own."""
    with detector.graphs(job.shape) as graphs:
        size = graphs.put(job.sizes)
        own = {name: graphs.get(x) for name, x in graphs.backbone(graphs.put(job.pixels()), size).items()}
        features = {name: graphs.put(x.astype(own[name].dtype)) for name, x in (given or own).items()}
        inputs = map(graphs.put, (job.noise[0], job.noise[1], job.settings.coefficients[0]))
        step = graphs.head({**features, "size": size}, *inputs, False)  # type: ignore[call-arg]
        boxes, scores, state = map(graphs.get, step)
        del features, size, step
    scores = scores.astype(np.float64).clip(1e-6, 1 - 1e-6)
    return {
        "backbone": own,
        "head": {"boxes": hulls(boxes[0]), "scores": np.log(scores / (1 - scores)), "next_state": state},
    }


def _errors(wanted: Tensors, got: Tensors) -> dict[str, float]:
    """Conditional boxes are left to the detections: they are sorted by score, so rounding reorders them."""
    names = [name for name in wanted if name != "conditions"]
    errors = dict.fromkeys(names, np.inf)
    names = [
        name for name in names if name in got and got[name].shape == wanted[name].shape and np.isfinite(got[name]).all()
    ]
    results = (IterationResult({name: side[name].astype(np.float32) for name in names}) for side in (got, wanted))
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
        compared = SimpleCompareFunc(check_error_stat="mean", atol=np.inf)(*results) if names else {}
    return errors | {name: float(own.mean_absdiff / (wanted[name].std() + 1e-12)) for name, own in compared.items()}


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
            settings = detector.settings(**options)
            self._found = list(detect_all(detector, sources, **options))
            self._jobs: list[Job] = []
            pairs = []
            for source in sources[:: -(-len(sources) // _CHANCE_IMAGES)]:
                image = load(source, settings.reading)
                windows = settings.tiling(image.shape).windows()
                pixels: Any = image[windows[len(windows) // 2]]
                self._jobs += [Job([pixels], settings)][: _TENSOR_IMAGES - len(self._jobs)]
                plain = {**options, **AS_IT_IS, "score": 0}
                pairs.append(detector([pixels, dithered(pixels)], **plain))
            self._chance = compare(*zip(*pairs, strict=True))
            self.verdict.changed = self._chance.percent
            self._tensors = [_tensors(detector, job, None) for job in self._jobs]
        self.verdict.accuracy = score(samples, self._found)[0] if samples else None

    def _probe(self, detector: Detector) -> str | None:
        with detector.graphs(probe.SHAPE) as graphs:
            for graph, name, error, limit in probe.measure(graphs, self._bundle.read(PROBE), "fp32"):
                if not error <= limit:
                    return f"the {graph} diverges first: on the probe '{name}' is off by {error:.3g}, over {limit:g}"
        return None

    def _differences(self, detector: Detector) -> Iterator[tuple[str, float]]:
        errors: dict[str, list[float]] = {}
        for job, wanted in zip(self._jobs, self._tensors, strict=True):
            got = _tensors(detector, job, wanted["backbone"])
            for graph in wanted:
                for name, error in _errors(wanted[graph], got[graph]).items():
                    errors.setdefault(f"{graph}/{name}", []).append(error)
        return ((name, float(np.mean(each))) for name, each in errors.items())

    def _further_falls(self, detector: Detector) -> list[float]:
        """Rounding reorders the conditional boxes, which moves AP as another seed does. More seeds even it out."""

        def ap50(own: Detector, seed: int) -> float:
            found = list(detect_all(own, self._sources, **{**self._options, "seed": seed}))
            return score(self._samples, found)[0].mean.ap50

        first = detector.settings(**self._options).seed
        with Detector(self._bundle.path, "onnxruntime", "fp32") as reference:
            return [ap50(reference, seed) - ap50(detector, seed) for seed in range(first + 1, first + _SEEDS)]

    def _judge(self, verdict: Verdict, detector: Detector) -> str | None:
        limits, found = TOLERANCES[verdict.precision], list(detect_all(detector, self._sources, **self._options))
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
                verdict.tensors = dict(self._differences(detector))
                for name, error in verdict.tensors.items():
                    graph, output = name.split("/")
                    if error <= (limit := getattr(TOLERANCES[precision], graph)):
                        continue
                    amount = f"off by {error:.3g}, over {limit:g}" if error < np.inf else "not finite, or misshapen"
                    verdict.failure = f"the {graph} diverges first: '{output}' is {amount}"
                    return verdict
                verdict.failure = self._judge(verdict, detector)
        except DiffdetError as refusal:
            verdict.failure = str(refusal)
        return verdict
