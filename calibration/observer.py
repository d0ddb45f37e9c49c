"""Runs the FP32 graphs through the ordinary sampling loop, and collects statistics of their tensors."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from ..engine.backends.onnxruntime import OnnxRuntimeBackend, Session
from ..engine.graphs.editing import FLOAT, add_node, add_weight, array_of, inputs_of, name_of, serialise
from ..engine.graphs.half import network
from ..engine.graphs.pooling import pooled_maps, use_cpu_form
from ..errors import DiffdetError
from .layers import Layers, output_name
from .ranges import Histogram

_SAMPLE_STRIDE = 13  # histograms count every 13th value; a prime, so that the sample meets every channel
_FP16_MAX = float(np.finfo(np.float16).max)
_MAX_SAFE_ACTIVATION = _FP16_MAX / 4  # leaves room for images that calibration did not see


class ObservedGraph:
    """A graph that records statistics as it runs.

    It keeps the largest magnitude of each tensor that would be in FP16, a histogram of each that INT8 would quantise,
    and each layer's multiply-accumulates (`macs`), summed over its `runs`.
    """

    def __init__(self, layers: Layers, maps: Collection[str]) -> None:
        self._layers = layers
        nodes = network(layers.model.graph, maps)
        tensors = {value for node in nodes for value in (*inputs_of(node), *node.outputs) if value.dtype == FLOAT}
        weights = {name_of(value): array_of(value) for value in tensors if value.is_initializer()}
        activations = {name_of(value) for value in tensors} - weights.keys()
        self._tensor_names = sorted(activations.union(layers.tensors_with_ranges()))
        self._largest = np.zeros(len(self._tensor_names))
        self._overflowing_weights = [
            name for name, weight in weights.items() if (abs(weight[np.isfinite(weight)]) > _FP16_MAX).any()
        ]
        self._histograms = {name: Histogram() for name in layers.tensors_with_ranges()}
        self.macs = dict.fromkeys(map(output_name, layers.products), 0.0)
        self.runs = 0
        self._session = Session(serialise(self._instrumented()))

    def _instrumented(self) -> ir.Model:
        """Return a copy of the graph that also outputs tensors' extremes and samples, and layers' shapes."""
        model = self._layers.model.clone()
        use_cpu_form(model)
        graph, values = model.graph, ir.convenience.create_value_mapping(model.graph)
        flat = add_weight(graph, "observer.flat", np.array([-1]))
        zero = add_weight(graph, "observer.zero", np.array([0]))
        end = add_weight(graph, "observer.end", np.array([np.iinfo(np.int64).max]))
        stride = add_weight(graph, "observer.stride", np.array([_SAMPLE_STRIDE]))
        extremes = []
        for name in self._tensor_names:
            row = add_node(graph, "Reshape", [values[name], flat], f"{name}.flat")
            extremes.append(add_node(graph, "ReduceMin", [row], f"{name}.min"))
            extremes.append(add_node(graph, "ReduceMax", [row], f"{name}.max"))
            if name in self._histograms:
                graph.outputs.append(add_node(graph, "Slice", [row, zero, end, zero, stride], f"{name}.sample"))
        graph.outputs.append(add_node(graph, "Concat", extremes, "observer.extremes", axis=0))
        measured = {name_of(value) for node in self._layers.products for value in (inputs_of(node)[0], node.outputs[0])}
        graph.outputs.extend(add_node(graph, "Shape", [values[name]], f"{name}.dims") for name in sorted(measured))
        return model

    def __call__(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = self._session(tensors)
        self._largest = np.maximum(self._largest, abs(results["observer.extremes"]).reshape(-1, 2).max(1))
        if not np.isfinite(self._largest).all():
            raise DiffdetError(f"the {self._layers.name} is not finite even in FP32; export the model again")
        for name, histogram in self._histograms.items():
            histogram.add(results[f"{name}.sample"])
        for node in self._layers.products:
            activation, weight = inputs_of(node)[:2]
            if node.op_type == "Conv":
                depth = math.prod(array_of(weight).shape[1:])
            else:
                depth = results[f"{activation.name}.dims"][-1]
            self.macs[output_name(node)] += float(depth * results[f"{output_name(node)}.dims"].prod())
        self.runs += 1
        return {name: results[name] for name in map(name_of, self._layers.model.graph.outputs)}

    def fp32_tensors(self) -> list[str]:
        """Return the names of the tensors that could overflow FP16."""
        activations = [name for name, largest in self._largest_by_name().items() if largest > _MAX_SAFE_ACTIVATION]
        return sorted(activations + self._overflowing_weights)

    def _largest_by_name(self) -> dict[str, float]:
        return dict(zip(self._tensor_names, self._largest.tolist(), strict=True))

    def limits(self, method: str) -> dict[str, float]:
        """Return the magnitude that INT8 maps to 127, for each quantised tensor."""
        largest = self._largest_by_name()
        return {name: histogram.limit(method, largest[name]) for name, histogram in self._histograms.items()}


class Observer(OnnxRuntimeBackend):
    """A back end whose two graphs record statistics."""

    def __init__(self, layers: Mapping[str, Layers]) -> None:
        maps = pooled_maps(layers["head"].model)
        self.observed = {name: ObservedGraph(graph_layers, maps) for name, graph_layers in layers.items()}
        super().__init__(self.observed["backbone"], self.observed["head"])
