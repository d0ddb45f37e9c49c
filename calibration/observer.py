"""Runs the FP32 graphs through the ordinary sampling loop, and watches their tensors."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from ..engine.backends.onnxruntime import OnnxRuntimeBackend, Session
from ..engine.graphs.editing import FLOAT, add_node, add_weight, array_of, inputs_of, name_of, serialise
from ..engine.graphs.half import network
from ..engine.graphs.pooling import pooled_maps, use_cpu_form
from ..errors import DiffdetError
from .layers import Layers, result_of
from .ranges import Histogram

_STRIDE = 13  # of the values that are counted; a prime, so that it meets every channel
_WIDE = float(np.finfo(np.float16).max) / 4  # leaves room for images that calibration did not see


class Watched:
    """One graph, with the largest magnitude of each tensor that FP16 would hold, and histograms for INT8."""

    def __init__(self, layers: Layers, maps: Collection[str]) -> None:
        self._layers = layers
        nodes = network(layers.model.graph, maps)
        tensors = {value for node in nodes for value in (*inputs_of(node), *node.outputs) if value.dtype == FLOAT}
        weights = {name_of(value): array_of(value) for value in tensors if value.is_initializer()}
        self._watched = sorted(set(map(name_of, tensors)) - weights.keys() | set(layers.ranged()))
        self._largest = np.zeros(len(self._watched))
        self._wide_weights = [name for name, w in weights.items() if (abs(w[np.isfinite(w)]) > 4 * _WIDE).any()]
        self._histograms = {name: Histogram() for name in layers.ranged()}
        self.macs = dict.fromkeys(map(result_of, layers.products), 0.0)
        self.runs = 0
        self._session = Session(serialise(self._instrumented()))

    def _instrumented(self) -> ir.Model:
        """A copy of the graph that also gives each watched tensor's extremes, samples of some, and products' shapes."""
        model = self._layers.model.clone()
        use_cpu_form(model)
        graph, values = model.graph, ir.convenience.create_value_mapping(model.graph)
        flat, start, end, stride = (
            add_weight(graph, f"watch.{n}", np.array([n])) for n in (-1, 0, np.iinfo(np.int64).max, _STRIDE)
        )
        extremes = []
        for name in self._watched:
            row = add_node(graph, "Reshape", [values[name], flat], f"{name}.flat")
            extremes.append(add_node(graph, "ReduceMin", [row], f"{name}.min"))
            extremes.append(add_node(graph, "ReduceMax", [row], f"{name}.max"))
            if name in self._histograms:
                graph.outputs.append(add_node(graph, "Slice", [row, start, end, start, stride], f"{name}.sample"))
        graph.outputs.append(add_node(graph, "Concat", extremes, "watch.ends", axis=0))
        measured = {name_of(value) for node in self._layers.products for value in (inputs_of(node)[0], node.outputs[0])}
        graph.outputs.extend(add_node(graph, "Shape", [values[name]], f"{name}.dims") for name in sorted(measured))
        return model

    def __call__(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = self._session(tensors)
        self._largest = np.maximum(self._largest, abs(results["watch.ends"]).reshape(-1, 2).max(1))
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
            self.macs[result_of(node)] += float(depth * results[f"{result_of(node)}.dims"].prod())
        self.runs += 1
        return {name: results[name] for name in map(name_of, self._layers.model.graph.outputs)}

    def fp32_tensors(self) -> list[str]:
        """The tensors that FP16 cannot be trusted to hold."""
        return sorted([*np.array(self._watched)[self._largest > _WIDE].tolist(), *self._wide_weights])

    def limits(self, method: str) -> dict[str, float]:
        largest = dict(zip(self._watched, self._largest.tolist(), strict=True))
        return {name: histogram.limit(method, largest[name]) for name, histogram in self._histograms.items()}


class Observer(OnnxRuntimeBackend):
    """A back end of two watched graphs."""

    def __init__(self, layers: Mapping[str, Layers]) -> None:
        maps = pooled_maps(layers["head"].model)
        self.watched = {name: Watched(own, maps) for name, own in layers.items()}
        super().__init__(self.watched["backbone"], self.watched["head"])
