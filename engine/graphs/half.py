"""Casts a graph's network to FP16 and leaves its geometry in FP32.

A strongly typed TensorRT engine computes each node in the type of its inputs, so the graph sets the precision.
The network consists of the layers with weights, the poolings, and every node on a path between two of those. The
image before its normalisation, the time tables, box decoding and the DDIM update lie on no such path.

Two kinds of node in the network stay in FP32: layer norms, whose sums of squares overflow first, and any node
that touches a tensor which came near FP16's limit during calibration.
"""

from collections.abc import Callable, Collection, Iterable

import numpy as np
import onnx_ir as ir

from ...errors import DiffdetError
from .editing import (
    FLOAT,
    HALF,
    add_cast,
    add_weight,
    array_of,
    cast_output,
    inputs_of,
    name_of,
    redirect,
    sort_and_prune,
)

LAYERS = {"Conv", "Gemm", "MatMul"}
_QUANTISERS = {"QuantizeLinear", "DequantizeLinear"}
_HALF_QUANTISERS_OPSET = 19
_ALWAYS_FP32 = {"LayerNormalization"}


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that have the type in which the node computes."""
    if node.domain:
        return inputs_of(node)[1:]  # pooling takes its boxes first
    return inputs_of(node)[:1] if node.op_type == "Resize" else inputs_of(node)


def _carries_activations(value: ir.Value) -> bool:
    producer = value.producer()
    return value.dtype == FLOAT or (producer is not None and producer.op_type in _QUANTISERS)


def _readers(node: ir.Node) -> Iterable[ir.Node]:
    for value in filter(_carries_activations, node.outputs):
        yield from (reader for reader in value.consumers() if value in _data_inputs(reader))


def _producers(values: Iterable[ir.Value]) -> Iterable[ir.Node]:
    for value in filter(_carries_activations, values):
        producer = value.producer()
        if producer is not None:
            yield producer


def _reachable(start: Iterable[ir.Node], neighbours: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
    """Return the `start` nodes and every node that following `neighbours` leads to."""
    seen, waiting = set(), list(start)
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting.extend(neighbours(node))
    return seen


def network(graph: ir.Graph, maps: Collection[str]) -> set[ir.Node]:
    """Return the nodes to run in FP16. `maps` names the feature maps, which the head's poolings read."""
    layers = [node for node in graph if node.op_type in LAYERS or node.domain]
    ends = [*layers, *_producers(output for output in graph.outputs if output.name in maps)]
    between = _reachable(layers, _readers) & _reachable(ends, lambda node: _producers(_data_inputs(node)))
    quantisers = {node for node in graph if node.op_type in _QUANTISERS}
    return {node for node in between if node.op_type not in _ALWAYS_FP32} | quantisers


def half_weight(graph: ir.Graph, weight: ir.Value, name: str) -> ir.Value:
    """Add an FP16 copy of an FP32 weight and return it. Raise DiffdetError if a value would overflow."""
    values = array_of(weight)
    if (abs(values[np.isfinite(values)]) > np.finfo(np.float16).max).any():
        raise DiffdetError(f"the weight {weight.name} does not fit in FP16; run 'diffdet calibrate', or use fp32")
    return add_weight(graph, name, values.astype(np.float16))


class _Conversions:
    """Converts tensors to the type that their readers need. Each tensor is converted at most once."""

    def __init__(self, graph: ir.Graph, prefix: str = "") -> None:
        self._graph, self._prefix = graph, prefix
        self._converted: dict[ir.Value, ir.Value] = {}

    def convert_inputs(self, node: ir.Node, in_half: Collection[ir.Value] = ()) -> None:
        """Make `node` read the inputs `in_half` as FP16, and its other floating-point inputs as FP32."""
        for index, value in enumerate(node.inputs):
            if value is None or value.dtype not in (FLOAT, HALF):
                continue
            wanted = HALF if value in in_half else FLOAT
            if value.dtype != wanted:
                node.replace_input_with(index, self._convert(value, wanted))

    def _convert(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value not in self._converted:
            name = f"{value.name}.{self._prefix}{'fp16' if dtype == HALF else 'fp32'}"
            if value.is_initializer() and dtype == HALF:
                self._converted[value] = half_weight(self._graph, value, name)
            else:
                self._converted[value] = add_cast(self._graph, value, dtype, name)
        return self._converted[value]


def cast_to_half(model: ir.Model, maps: Collection[str], fp32_tensors: Collection[str] = ()) -> None:
    """Cast the network of a model from `editing.load` to FP16, in place.

    The feature `maps` pass from the backbone to the head in FP16. The tensors named in `fp32_tensors` stay in FP32.
    """
    graph, fp32_tensors = model.graph, set(fp32_tensors)
    if any(node.op_type in _QUANTISERS for node in graph):
        owners: list[ir.Model | ir.Function] = [model, *model.functions.values()]
        for owner in owners:
            owner.opset_imports[""] = _HALF_QUANTISERS_OPSET
    half_maps = set(maps) - fp32_tensors
    half_nodes = {
        node
        for node in network(graph, maps)
        if fp32_tensors.isdisjoint(map(name_of, [*inputs_of(node), *node.outputs]))
    }
    half_inputs = [value for value in graph.inputs if value.name in half_maps]
    for value in (*half_inputs, *(output for node in half_nodes for output in node.outputs)):
        if value.dtype == FLOAT:
            value.type = ir.TensorType(HALF)

    conversions = _Conversions(graph)
    for node in list(graph):
        if node.op_type != "Shape":
            conversions.convert_inputs(node, _data_inputs(node) if node in half_nodes else ())
        if node.op_type == "Cast" and node in half_nodes:
            node.attributes.add(ir.AttrInt64("to", HALF))
    for index, output in enumerate(graph.outputs):
        wanted = HALF if output.name in half_maps else FLOAT
        if output.dtype != wanted:
            cast_output(graph, index, wanted)
    sort_and_prune(model)


def round_each_node(model: ir.Model) -> None:
    """Make every FP16 node compute in FP32 and round its result, in place.

    ONNX Runtime would run a whole chain of FP16 nodes in FP32, and so hide an overflow.
    """
    graph = model.graph
    nodes = [node for node in graph if node.op_type not in ("Cast", "Shape")]
    conversions = _Conversions(graph, "read.")
    for node in nodes:
        conversions.convert_inputs(node)
    for result in [output for node in nodes for output in node.outputs if output.dtype == HALF]:
        name, uses = name_of(result), result.uses()
        result.name, result.type = f"{name}.exact", ir.TensorType(FLOAT)
        rounded = add_cast(graph, result, HALF, name)
        redirect(uses, rounded)
        if result.is_graph_output():
            graph.outputs[graph.outputs.index(result)] = rounded
    sort_and_prune(model)
