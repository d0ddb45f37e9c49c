"""The probe: recorded FP32 results for one small image, which check a back end without a reference runtime.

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
_VALUES_PER_MAP = 4096  # only an even sample of each feature map is recorded, to keep the file small

TOLERANCES = {
    "fp32": Tolerance(1e-3, 0.01, 0.02, 0.02),
    "fp16": Tolerance(0.02, 0.15, 0.25, 0.15),
    "bf16": Tolerance(0.05, 0.15, 0.25, 0.15),
    "int8": Tolerance(0.02, 0.15, 0.25, 0.15),  # `check` adds twice the errors that calibration simulated
}


def _run(graphs: Graphs, inputs: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each output's name and its values, as the probe records them."""
    conditions = {CONDITIONS: inputs[CONDITIONS]} if CONDITIONS in inputs else None
    for name, values in outputs(graphs, inputs, conditions):
        if graph_of(name) == "backbone" and name != CONDITIONS:
            values = values.ravel()[np.linspace(0, values.size - 1, _VALUES_PER_MAP).astype(int)]
        yield name, values


def record(graphs: Graphs, manifest: Manifest) -> bytes:
    """Run the probe on FP32 `graphs`, and return its inputs and results as an .npz file."""
    image, _ = radar_scene(SHAPE.height, SHAPE.width)
    boxes = manifest.boxes if manifest.learnt_boxes else SHAPE.boxes
    state, noise = np.random.default_rng(0).standard_normal((2, 1, boxes, *manifest.state_shape), np.float32)
    inputs = {
        "image": image[None],
        "size": np.array([[SHAPE.height - 9, SHAPE.width - 20]], np.float32),  # so that masking is checked too
        "state": state,
        "noise": noise,
        "coefficients": ddim_coefficients(2)[0],
    }
    file = io.BytesIO()
    np.savez_compressed(file, **inputs, **dict(_run(graphs, inputs)))  # type: ignore[arg-type]
    return file.getvalue()


def measure(graphs: Graphs, probe: bytes) -> Iterator[tuple[str, float]]:
    """Yield each output's name and its error against the recorded probe.

    The backbone's outputs come first, and the head runs only if the caller reads on.
    """
    recorded = dict(np.load(io.BytesIO(probe)))
    for name, actual in _run(graphs, recorded):
        yield name, error(name, actual, recorded.get(name))


def check(
    graphs: Graphs, probe: bytes, precision: str, subject: str, expected: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Return each output's error on the probe, or raise `DiffdetError` if one is beyond its tolerance.

    `subject` names the back end in the message. `expected` has the errors that calibration simulated for INT8.
    """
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
