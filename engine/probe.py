"""FP32 results for one small image, by which any back end can be checked without a reference runtime.

Pooling is discontinuous, so a stray box can differ between two correct implementations. Boxes are
therefore judged by quantiles. The head starts from the recorded conditional boxes, because a
rounding error can swap two of them and so hand each the other's noise.
"""

import io
from typing import NamedTuple

import numpy as np

from ..data.simulation import radar_scene
from ..errors import DiffdetError
from ..geometry import iou, paired_iou
from ..geometry.diffusion import ddim_coefficients
from .bundle import Manifest
from .sampling import Graphs, Shape

SHAPE = Shape(batch=1, height=256, width=256, boxes=64)
_SAMPLED = 4096  # values kept of each feature map
_CONDITIONS = 16  # the best of them must reappear


class Tolerance(NamedTuple):
    features: float  # relative L2 error
    boxes: float  # 1 - IoU, for three boxes in four
    logits: float  # for three in four
    state: float  # for three values in four


TOLERANCES = {"fp32": Tolerance(1e-3, 0.01, 0.02, 0.02), "fp16": Tolerance(0.02, 0.15, 0.25, 0.15)}


def _run(graphs: Graphs, given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    image, size, state, noise, coefficients = (
        graphs.put(given[name]) for name in ("image", "size", "state", "noise", "coefficients")
    )
    features = dict(graphs.backbone(image, size))
    results = {name: graphs.get(tensor).astype(np.float32) for name, tensor in features.items()}
    for name in results.keys() - {"conditions"}:
        results[name] = results[name].ravel()[np.linspace(0, results[name].size - 1, _SAMPLED).astype(int)]
    if "conditions" in given:
        features["conditions"] = graphs.put(given["conditions"])
    step = graphs.head({**features, "size": size}, state, noise, coefficients, False)
    return {**results, **{name: graphs.get(tensor) for name, tensor in step._asdict().items()}}


def record(graphs: Graphs, manifest: Manifest) -> bytes:
    """Run the probe on FP32 `graphs`, and return its inputs and results as an .npz file."""
    image, _ = radar_scene(SHAPE.height, SHAPE.width)
    state, noise = np.random.default_rng(0).standard_normal((2, 1, SHAPE.boxes, *manifest.state_shape), np.float32)
    given = {
        "image": image[None],
        "size": np.array([[SHAPE.height - 9, SHAPE.width - 20]], np.float32),  # so that masking is checked too
        "state": state,
        "noise": noise,
        "coefficients": ddim_coefficients(2)[0],
    }
    file = io.BytesIO()
    np.savez_compressed(file, **given, **_run(graphs, given))  # type: ignore[arg-type]
    return file.getvalue()


def _logit(scores: np.ndarray) -> np.ndarray:
    scores = scores.astype(np.float64).clip(1e-6, 1 - 1e-4)
    return np.log(scores / (1 - scores))


def _error(name: str, got: np.ndarray, wanted: np.ndarray, limits: Tolerance) -> tuple[float, float]:
    if got.shape != wanted.shape or not np.isfinite(got).all():
        return np.inf, 0
    if name == "conditions":
        return np.quantile(1 - iou(wanted[0, :_CONDITIONS], got[0]).max(1), 0.75), limits.boxes
    if name == "boxes":
        return np.quantile(1 - paired_iou(got.astype(float), wanted.astype(float)), 0.75), limits.boxes
    if name == "scores":
        return np.quantile(abs(_logit(got) - _logit(wanted)), 0.75), limits.logits
    if name == "next_state":
        return np.quantile(abs(got - wanted), 0.75), limits.state
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)), limits.features


def check(graphs: Graphs, probe: bytes, precision: str, subject: str) -> dict[str, float]:
    """Refuse `graphs` unless they reproduce the recorded probe. Returns each output's error."""
    recorded = dict(np.load(io.BytesIO(probe)))
    errors = {}
    for name, got in _run(graphs, recorded).items():
        errors[name], limit = _error(name, got, recorded[name], TOLERANCES[precision])
        if not errors[name] <= limit:
            remedy = "use the precision fp32" if precision != "fp32" else "use another back end, and report this"
            raise DiffdetError(
                f"{subject} disagrees with FP32 on the probe image: '{name}' is off by {errors[name]:.3g}, "
                f"where {limit} is allowed; {remedy}"
            )
    return errors
