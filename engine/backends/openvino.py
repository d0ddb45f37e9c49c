"""Runs the graphs on a CPU with OpenVINO, which has BF16 and is faster once it has compiled a shape."""

import functools
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ...data.cache import cached
from ...errors import DiffdetError
from ..bundle import PROBE, Bundle, BundleAtPrecision, digest
from ..checks import probe
from ..graphs.editing import parse
from ..graphs.openvino import input_dimensions, lower_backbone, lower_head
from .interface import Step
from .onnxruntime import OnnxRuntimeBackend, Session, check_inputs, thread_limit
from .table import Arrays, FeatureTable, HostGraph

_TELEMETRY = "openvino_telemetry"
# Each compiled shape holds a copy of the weights, so only as many shapes are kept as fit into these bytes.
_KEPT_BYTES, _FEWEST_KEPT, _MOST_KEPT = 256 << 20, 3, 16


@functools.cache
def library() -> ModuleType:
    """Import and return OpenVINO, without its telemetry. Never import it in another way.

    Its import sends an event to Google Analytics, unless its telemetry package cannot be imported. Then it binds a
    stub that does nothing, for the rest of the process.
    """
    loaded = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_TELEMETRY]
        if loaded is not None:
            sys.modules[_TELEMETRY] = loaded


@functools.cache
def _core() -> Any:
    return library().Core()


def has_bf16() -> bool:
    """Return whether this CPU multiplies in BF16 natively. Every CPU that does also has VNNI."""
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Compiled:
    """One graph without local functions, compiled for each set of input shapes, since dynamic ones run slowly.

    `hint` is OpenVINO's inference precision; "dynamic" keeps the graph's own types. With `share_outputs`, results
    are valid only until the next run.
    """

    def __init__(self, graph: bytes, hint: str = "dynamic", share_outputs: bool = False) -> None:
        self._share_outputs = share_outputs
        self._model = _core().read_model(graph)
        self._inputs = [port.any_name for port in self._model.inputs]
        self._outputs = [port.any_name for port in self._model.outputs]
        self._options = {
            "INFERENCE_PRECISION_HINT": hint,
            "INFERENCE_NUM_THREADS": thread_limit(),
            "ENABLE_CPU_PINNING": False,  # several processes would all choose the same cores
        }
        self._max_shapes = min(max(_KEPT_BYTES // len(graph), _FEWEST_KEPT), _MOST_KEPT)
        self._requests: dict[tuple[tuple[int, ...], ...], Any] = {}  # by input shapes, the most recently used last

    def _request(self, inputs: Arrays) -> Any:
        """Return the inference request for these inputs' shapes, compiling the graph if they are new."""
        shapes = tuple(array.shape for array in inputs.values())
        request = self._requests.pop(shapes, None)
        if request is None:
            if len(self._requests) == self._max_shapes:
                del self._requests[next(iter(self._requests))]
            model = self._model.clone()
            model.reshape({name: list(array.shape) for name, array in inputs.items()})
            request = _core().compile_model(model, "CPU", self._options).create_infer_request()
        self._requests[shapes] = request
        return request

    def __call__(self, tensors: Arrays) -> dict[str, np.ndarray]:
        return self.into(tensors, {})

    def into(self, tensors: Arrays, arrays: Arrays) -> dict[str, np.ndarray]:
        """Run the graph, and write the outputs that `arrays` names straight into those arrays."""
        inputs = {name: tensors[name] for name in self._inputs}
        request = self._request(inputs)
        for name, array in arrays.items():
            request.set_tensor(name, library().Tensor(array, shared_memory=True))
        results = request.infer(inputs, share_inputs=True, share_outputs=True)
        outputs = dict(arrays)
        for name in self._outputs:
            if name not in arrays:
                outputs[name] = results[name] if self._share_outputs else results[name].copy()
        return outputs


class _PiecewiseHead:
    """A head that was cut into pieces, each of which may read the inputs and the outputs of earlier pieces."""

    def __init__(self, pieces: Sequence[HostGraph]) -> None:
        self._pieces = pieces

    def __call__(self, inputs: Arrays) -> dict[str, np.ndarray]:
        tensors = dict(inputs)
        for piece in self._pieces:
            tensors |= piece(tensors)
        return {name: tensors[name] for name in Step._fields}


def stored_graphs(variant: BundleAtPrecision) -> dict[str, bytes]:
    """Return the bundle's graphs that OpenVINO starts from.

    In INT8 it is faster on TensorRT's Q/DQ nodes, but without VNNI their 8-bit weights could saturate its sums.
    """
    return variant.graphs(cpu=not has_bf16())


def open_openvino(bundle: Bundle, precision: str) -> OnnxRuntimeBackend:
    """Open a bundle on OpenVINO. It must pass the probe once for each CPU and version of OpenVINO."""
    if precision == "bf16" and not has_bf16():
        raise DiffdetError("this CPU has no bf16; use fp32 or int8")
    variant = BundleAtPrecision(bundle, "fp32" if precision == "bf16" else precision)
    graphs = stored_graphs(variant)
    inputs = {name: input_dimensions(parse(graph)) for name, graph in graphs.items()}
    for name in graphs:
        check_inputs(name, inputs[name])
    backbone = Compiled(lower_backbone(graphs["backbone"], precision))
    pieces: list[HostGraph] = [
        Session(piece.graph) if piece.is_pooling else Compiled(piece.graph)
        for piece in lower_head(graphs["head"], precision)
    ]
    table = FeatureTable(inputs["head"], backbone.into, _PiecewiseHead(pieces))
    backend = OnnxRuntimeBackend(table.run_backbone, table.run_head, precision)

    def check() -> bytes:
        probe.check(backend, bundle.read(PROBE), precision, f"{precision} OpenVINO", variant.probe_errors)
        return b"passed"

    cache_key = [variant.key, precision, library().__version__, _core().get_property("CPU", "FULL_DEVICE_NAME")]
    cached(f"openvino-probes/{digest(repr(cache_key).encode())}", check)
    return backend
