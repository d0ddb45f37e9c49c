"""How far the graphs' outputs are from those of FP32. The probe, `verify` and `calibrate` all compare by this.

Pooling is discontinuous, so a stray box can differ between two correct implementations. The head's outputs are
therefore judged by their third quartile.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...geometry import iou, paired_iou
from ..backends.interface import Graphs, Step
from ..sampling import Job

CONDITIONS = "conditions"
"""ReDiffDet's conditional boxes. The backbone's other outputs are feature maps."""
INT8_MAP_ERROR = 0.25
"""Beyond this, INT8 has ruined a feature map."""

_BEST_CONDITIONS = 16  # must reappear, in any order


class Tolerance(NamedTuple):
    features: float  # relative L2 error
    boxes: float  # 1 - IoU
    logits: float
    state: float

    def of(self, output: str) -> float:
        limits = {CONDITIONS: self.boxes, "boxes": self.boxes, "scores": self.logits, "next_state": self.state}
        return limits.get(output, self.features)


def graph_of(output: str) -> str:
    return "head" if output in Step._fields else "backbone"


def first_step_inputs(job: Job) -> dict[str, np.ndarray]:
    """The graphs' inputs for the first step of a job of one image."""
    state, noise = job.settings.noise[:2, None]
    coefficients = job.settings.coefficients[0]
    return {"image": job.pixels(), "size": job.sizes, "state": state, "noise": noise, "coefficients": coefficients}


def outputs(
    graphs: Graphs, inputs: Mapping[str, np.ndarray], features: Mapping[str, np.ndarray] | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """The name and the values of each output of the backbone, and then of one step.

    The head reads the given `features` in place of the backbone's own, so that its errors are its own.
    """
    size = graphs.put(inputs["size"])
    tensors = dict(graphs.backbone(graphs.put(inputs["image"]), size))
    for name, tensor in list(tensors.items()):
        values = graphs.get(tensor)
        yield name, values.astype(np.float32)
        if features and name in features:
            tensors[name] = graphs.put(features[name].astype(values.dtype))
    state, noise, coefficients = (graphs.put(inputs[name]) for name in ("state", "noise", "coefficients"))
    for name, tensor in graphs.head({**tensors, "size": size}, state, noise, coefficients, False)._asdict().items():
        yield name, graphs.get(tensor)


def _logit(scores: np.ndarray) -> np.ndarray:
    scores = scores.astype(np.float64).clip(1e-6, 1 - 1e-4)
    return np.log(scores / (1 - scores))


def error(output: str, got: np.ndarray, wanted: np.ndarray | None) -> float:
    """In the measure that `Tolerance` gives for this output; infinite if it is misshapen or not finite."""
    if wanted is None or got.shape != wanted.shape or not np.isfinite(got).all():
        return np.inf
    if output == CONDITIONS:
        errors = 1 - iou(wanted[0, :_BEST_CONDITIONS], got[0]).max(1)
    elif output == "boxes":
        errors = 1 - paired_iou(got.astype(float), wanted.astype(float))
    elif output == "scores":
        errors = abs(_logit(got) - _logit(wanted))
    elif output == "next_state":
        errors = abs(got - wanted)
    else:
        return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
    return float(np.quantile(errors, 0.75))
