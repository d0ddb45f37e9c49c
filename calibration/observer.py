"""Runs the FP32 graphs through the ordinary sampling loop, and watches their tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..engine import half
from ..engine.onnxruntime_backend import Session
from ..engine.sampling import Step
from ..errors import DiffdetError
from .layers import Layers
from .ranges import Histogram

_STRIDE = 13  # of the values that are counted; a prime, so that it meets every channel
_WIDE = float(np.finfo(np.float16).max) / 4  # leaves room for images that calibration did not see


class Watched:
    """One graph, with the largest magnitude of each tensor that FP16 would hold, and histograms for INT8."""

    def __init__(self, layers: Layers) -> None:
        self._layers, graph = layers, layers.model.graph
        network = [graph.node[index] for index in half.network(graph)]
        tensors = {name for node in network for name in (*node.input, *node.output)} & half.float_tensors(graph)
        self._watched = sorted(tensors - layers.weights.keys() | set(layers.ranged()))
        self._largest = np.zeros(len(self._watched))
        weights = {name: numpy_helper.to_array(layers.weights[name]) for name in tensors & layers.weights.keys()}
        self._wide_weights = [name for name, w in weights.items() if (abs(w[np.isfinite(w)]) > 4 * _WIDE).any()]
        self._histograms = {name: Histogram() for name in layers.ranged()}
        self.macs = dict.fromkeys((node.output[0] for node in layers.products), 0.0)
        self.runs = 0
        self._session = Session(self._instrumented().SerializeToString())

    def _instrumented(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._layers.model)
        graph = model.graph

        def add(kind: str, inputs: list[str], output: str, shown: bool = False, **attributes: Any) -> str:
            graph.node.append(helper.make_node(kind, inputs, [output], **attributes))
            graph.output.extend([onnx.ValueInfoProto(name=output)] * shown)
            return output

        flat, start, end, stride = (
            add("Constant", [], f"watch.{n}", value_ints=[n]) for n in (-1, 0, np.iinfo(np.int64).max, _STRIDE)
        )
        for name in self._watched:
            values = add("Reshape", [name, flat], f"{name}.flat")
            add("ReduceMax", [values], f"{name}.max")
            add("ReduceMin", [values], f"{name}.min")
            if name in self._histograms:
                add("Slice", [values, start, end, start, stride], f"{name}.sample", True)
        add("Concat", [f"{name}.{end}" for name in self._watched for end in ("min", "max")], "watch.ends", True, axis=0)
        for node in self._layers.products:
            for name in (node.input[0], node.output[0]):
                if not any(output.name == f"{name}.dims" for output in graph.output):
                    add("Shape", [name], f"{name}.dims", True)
        return model

    def __call__(self, **tensors: np.ndarray) -> dict[str, np.ndarray]:
        results = self._session(**tensors)
        self._largest = np.maximum(self._largest, abs(results["watch.ends"]).reshape(-1, 2).max(1))
        if not np.isfinite(self._largest).all():
            raise DiffdetError(f"the {self._layers.name} is not finite even in FP32; export the model again")
        for name, histogram in self._histograms.items():
            histogram.add(results[f"{name}.sample"])
        for node in self._layers.products:
            conv = node.op_type == "Conv"
            depth = (
                math.prod(self._layers.weights[node.input[1]].dims[1:])
                if conv
                else results[f"{node.input[0]}.dims"][-1]
            )
            self.macs[node.output[0]] += float(depth * results[f"{node.output[0]}.dims"].prod())
        self.runs += 1
        return {output.name: results[output.name] for output in self._layers.model.graph.output}

    def wide(self) -> list[str]:
        """The tensors that FP16 cannot be trusted to hold."""
        return sorted([*np.array(self._watched)[self._largest > _WIDE].tolist(), *self._wide_weights])

    def limits(self, method: str) -> dict[str, float]:
        largest = dict(zip(self._watched, self._largest.tolist(), strict=True))
        return {name: histogram.limit(method, largest[name]) for name, histogram in self._histograms.items()}


class Observer:
    """`Graphs` on two watched graphs."""

    def __init__(self, layers: Mapping[str, Layers]) -> None:
        self.graphs = {name: Watched(own) for name, own in layers.items()}

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    get = put

    def backbone(self, image: np.ndarray, size: np.ndarray) -> dict[str, np.ndarray]:
        return self.graphs["backbone"](image=image, size=size)

    def head(self, features: Mapping[str, Any], state: Any, noise: Any, coefficients: Any, final: bool) -> Step:
        return Step(**self.graphs["head"](**features, state=state, noise=noise, coefficients=coefficients))
