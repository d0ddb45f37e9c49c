"""FP32 results for one small image, by which any back end can be checked without a reference runtime.

The head starts from the recorded conditional boxes, because a rounding error can swap two of them and so hand
each the other's noise.
"""

import io
from collections.abc import Iterator, Mapping

import numpy as np

from ...data.simulation import radar_scene
from ...errors import DiffdetError
from ...geometry.diffusion import ddim_coefficients
from ..backends.interface import Graphs, Shape
from ..bundle import Manifest
from .tensors import CONDITIONS, Tolerance, error, graph_of, outputs

SHAPE = Shape(batch=1, height=256, width=256, boxes=64)
_SAMPLED = 4096  # values kept of each feature map

TOLERANCES = {"fp32": Tolerance(1e-3, 0.01, 0.02, 0.02), "fp16": Tolerance(0.02, 0.15, 0.25, 0.15)}
TOLERANCES["bf16"] = Tolerance(0.05, 0.15, 0.25, 0.15)
TOLERANCES["int8"] = TOLERANCES["fp16"]  # beyond twice the errors that calibration simulated


def _run(graphs: Graphs, given: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    conditions = {CONDITIONS: given[CONDITIONS]} if CONDITIONS in given else None
    for name, values in outputs(graphs, given, conditions):
        if graph_of(name) == "backbone" and name != CONDITIONS:
            values = values.ravel()[np.linspace(0, values.size - 1, _SAMPLED).astype(int)]
        yield name, values


def record(graphs: Graphs, manifest: Manifest) -> bytes:
    """Run the probe on FP32 `graphs`, and return its inputs and results as an .npz file."""
    image, _ = radar_scene(SHAPE.height, SHAPE.width)
    boxes = manifest.boxes if manifest.learnt_boxes else SHAPE.boxes
    state, noise = np.random.default_rng(0).standard_normal((2, 1, boxes, *manifest.state_shape), np.float32)
    given = {
        "image": image[None],
        "size": np.array([[SHAPE.height - 9, SHAPE.width - 20]], np.float32),  # so that masking is checked too
        "state": state,
        "noise": noise,
        "coefficients": ddim_coefficients(2)[0],
    }
    file = io.BytesIO()
    np.savez_compressed(file, **given, **dict(_run(graphs, given)))  # type: ignore[arg-type]
    return file.getvalue()


def measure(graphs: Graphs, probe: bytes) -> Iterator[tuple[str, float]]:
    """Each output's name and its distance from the recorded probe. The head runs only when its first is asked for."""
    recorded = dict(np.load(io.BytesIO(probe)))
    for name, got in _run(graphs, recorded):
        yield name, error(name, got, recorded.get(name))


def check(
    graphs: Graphs, probe: bytes, precision: str, subject: str, expected: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Refuse `graphs` unless they reproduce the recorded probe. Returns each output's error."""
    errors = {}
    for name, distance in measure(graphs, probe):
        limit = TOLERANCES[precision].of(name) + 2 * (expected or {}).get(name, 0)
        if not distance <= limit:
            remedy = "use another back end, and report this" if precision == "fp32" else "calibrate, or use fp32"
            raise DiffdetError(
                f"{subject} disagrees with FP32 on the probe image: the {graph_of(name)}'s '{name}' is off by "
                f"{distance:.3g}, where {limit:.3g} is allowed; {remedy}"
            )
        errors[name] = distance
    return errors
