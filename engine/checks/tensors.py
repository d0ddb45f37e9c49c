"""Measures how far the graphs' outputs are from those of FP32, for the probe, `verify` and `calibrate`.

Pooling is discontinuous, so a stray box can differ between two correct implementations. The error of a head's output
is therefore the third quartile over its boxes, and not the largest.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...geometry import iou, paired_iou
from ..backends.interface import Graphs, Step
from ..sampling import Job

CONDITIONS = "conditions"
"""The name of ReDiffDet's conditional boxes. The backbone's other outputs are feature maps."""
INT8_MAP_ERROR = 0.2
"""The relative L2 error beyond which INT8 has ruined a feature map."""

_BEST_CONDITIONS = 16  # this many of the best conditional boxes must reappear, in any order


class Tolerance(NamedTuple):
    """The largest error that is allowed for each kind of output."""

    features: float  # relative L2 error
    boxes: float  # 1 - IoU
    logits: float  # absolute error of the scores, as logits
    state: float  # absolute error of the next state

    def of(self, output: str) -> float:
        """Return the limit for the output of this name."""
        limits = {CONDITIONS: self.boxes, "boxes": self.boxes, "scores": self.logits, "next_state": self.state}
        return limits.get(output, self.features)


def graph_of(output: str) -> str:
    """Return the name of the graph that has this output."""
    return "head" if output in Step._fields else "backbone"


def first_step_inputs(job: Job) -> dict[str, np.ndarray]:
    """Return the graphs' inputs for the first step of a job of one image."""
    state, noise = job.settings.noise[:2, None]
    coefficients = job.settings.coefficients[0]
    return {"image": job.pixels(), "size": job.sizes, "state": state, "noise": noise, "coefficients": coefficients}


def outputs(
    graphs: Graphs, inputs: Mapping[str, np.ndarray], features: Mapping[str, np.ndarray] | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the values of each output of the backbone, and then of one step of the head.

    The head reads the given `features` instead of the backbone's, so that it does not inherit the backbone's errors.
    """
    size = graphs.put(inputs["size"])
    tensors = dict(graphs.backbone(graphs.put(inputs["image"]), size))
    for name, tensor in list(tensors.items()):
        values = graphs.get(tensor)
        yield name, values.astype(np.float32)
        if features and name in features:
            tensors[name] = graphs.put(features[name].astype(values.dtype))
    state, noise, coefficients = (graphs.put(inputs[name]) for name in ("state", "noise", "coefficients"))
    step = graphs.head({**tensors, "size": size}, state, noise, coefficients, False)
    for name, tensor in step._asdict().items():
        yield name, graphs.get(tensor)


def _logit(scores: np.ndarray) -> np.ndarray:
    scores = scores.astype(np.float64).clip(1e-6, 1 - 1e-4)
    return np.log(scores / (1 - scores))


def error(output: str, actual: np.ndarray, expected: np.ndarray | None) -> float:
    """Return an output's error, in the measure of `Tolerance`. It is infinite for a wrong shape, NaN or infinity."""
    if expected is None or actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    if output == CONDITIONS:
        errors = 1 - iou(expected[0, :_BEST_CONDITIONS], actual[0]).max(1)
    elif output == "boxes":
        errors = 1 - paired_iou(actual.astype(float), expected.astype(float))
    elif output == "scores":
        errors = abs(_logit(actual) - _logit(expected))
    elif output == "next_state":
        errors = abs(actual - expected)
    else:
        return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return float(np.quantile(errors, 0.75))
