"""FP32 results for one small image, by which any back end can be checked without a reference runtime.

Pooling is discontinuous, so a stray box can differ between two correct implementations. Boxes are
therefore judged by quantiles. The head starts from the recorded conditional boxes, because a
rounding error can swap two of them and so hand each the other's noise.
"""

import io
from collections.abc import Iterator, Mapping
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
TOLERANCES["int8"] = TOLERANCES["fp16"]  # beyond twice the errors that calibration simulated


def _run(graphs: Graphs, given: dict[str, np.ndarray]) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each output's graph, name and values. The head runs only when its first is asked for."""
    image, size, state, noise, coefficients = (
        graphs.put(given[name]) for name in ("image", "size", "state", "noise", "coefficients")
    )
    features = dict(graphs.backbone(image, size))
    for name, tensor in features.items():
        values = graphs.get(tensor).astype(np.float32)
        sampled = values.ravel()[np.linspace(0, values.size - 1, _SAMPLED).astype(int)]
        yield "backbone", name, values if name == "conditions" else sampled
    if "conditions" in given:
        features["conditions"] = graphs.put(given["conditions"])
    for name, tensor in graphs.head({**features, "size": size}, state, noise, coefficients, False)._asdict().items():
        yield "head", name, graphs.get(tensor)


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
    np.savez_compressed(file, **given, **{name: values for _, name, values in _run(graphs, given)})  # type: ignore[arg-type]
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


def measure(graphs: Graphs, probe: bytes, precision: str) -> Iterator[tuple[str, str, float, float]]:
    """Each output's graph, name, distance from the recorded probe, and tolerance."""
    recorded = dict(np.load(io.BytesIO(probe)))
    for graph, name, got in _run(graphs, recorded):
        yield graph, name, *_error(name, got, recorded.get(name, np.zeros(0)), TOLERANCES[precision])


def check(
    graphs: Graphs, probe: bytes, precision: str, subject: str, expected: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Refuse `graphs` unless they reproduce the recorded probe. Returns each output's error."""
    errors = {}
    for graph, name, error, limit in measure(graphs, probe, precision):
        errors[name] = error
        if not error <= (limit := limit + 2 * (expected or {}).get(name, 0)):
            remedy = "use another back end, and report this" if precision == "fp32" else "calibrate, or use fp32"
            raise DiffdetError(
                f"{subject} disagrees with FP32 on the probe image: the {graph}'s '{name}' is off by {error:.3g}, "
                f"where {limit:.3g} is allowed; {remedy}"
            )
    return errors
