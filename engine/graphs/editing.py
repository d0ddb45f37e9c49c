"""Helpers that read, write, search and edit `onnx_ir` graphs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass, TopologicalSortPass

from ...errors import DiffdetError

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def parse(content: bytes) -> ir.Model:
    """Deserialise an ONNX model as it is. `load` also prepares it for rewrites that need types and shapes."""
    return ir.from_proto(onnx.load_from_string(content))


def serialise(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


def name_of(value: ir.Value) -> str:
    assert value.name
    return value.name


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, without the optional ones that it leaves out."""
    return [value for value in node.inputs if value is not None]


def array_of(weight: ir.Value) -> np.ndarray:
    """Return the values of an initializer."""
    assert weight.const_value is not None
    return weight.const_value.numpy()


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """Return a node's attributes as plain values, by name."""
    return {name: attribute.value for name, attribute in node.attributes.items()}


def producer_of(value: ir.Value, operator: str) -> ir.Node | None:
    """Return the node that computes `value` if it is an `operator`, and None otherwise."""
    node = value.producer()
    return node if node is not None and node.op_type == operator else None


def sole_reader(value: ir.Value, *operators: str) -> ir.Node | None:
    """Return the only node that reads a tensor's values, if it is one of `operators`. Shape nodes do not count."""
    readers = [reader for reader in value.consumers() if reader.op_type != "Shape"]
    if len(readers) == 1 and readers[0].op_type in operators and not value.is_graph_output():
        return readers[0]
    return None


def redirect(uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
    """Make each of these uses, which are pairs of a node and an input index, read `value` instead."""
    for reader, index in uses:
        reader.replace_input_with(index, value)


def add_weight(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    """Store `array` in the graph as an initializer, and return it."""
    tensor = ir.tensor(array, name=name)
    weight = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
    graph.register_initializer(weight)
    return weight


def add_node(graph: ir.Graph, operator: str, inputs: list[ir.Value], name: str, **attributes: object) -> ir.Value:
    """Append a node with one output called `name`, and return that output.

    The node goes to the end of the graph, so sort the graph afterwards if an earlier node reads it.
    """
    node = ir.node(operator, inputs, attributes, outputs=[ir.Value(name=name)], name=f"{operator}:{name}")  # type: ignore[arg-type]
    graph.append(node)
    return node.outputs[0]


def add_cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType, name: str) -> ir.Value:
    result = add_node(graph, "Cast", [value], name, to=int(dtype))
    result.type, result.shape = ir.TensorType(dtype), value.shape
    return result


def add_gemm_without_bias(graph: ir.Graph, gemm: ir.Node) -> ir.Value:
    """Append a copy of a Gemm that leaves out its bias, and return the copy's output."""
    name = f"{name_of(gemm.outputs[0])}.unbiased"
    return add_node(graph, "Gemm", inputs_of(gemm)[:2], name, **attributes_of(gemm))


def cast_output(graph: ir.Graph, index: int, dtype: ir.DataType) -> None:
    """Give one of the graph's outputs another type, under the same name."""
    output = graph.outputs[index]
    name = name_of(output)
    output.name = f"{name}.made"
    graph.outputs[index] = add_cast(graph, output, dtype, name)


def sort_and_prune(model: ir.Model) -> None:
    """Sort the nodes topologically, and remove the nodes and weights that nothing reads."""
    TopologicalSortPass()(model)
    RemoveUnusedNodesPass()(model)


def load(content: bytes) -> ir.Model:
    """Parse a stored graph, widen its FP16 weights to FP32, and infer the type and shape of every tensor."""
    model = parse(content)
    graph = model.graph
    for node in list(graph):
        stored = node.inputs[0] if node.op_type == "Cast" else None
        if stored is not None and stored.is_initializer() and stored.dtype == HALF:  # a weight of --half-weights
            weight = add_weight(graph, name_of(node.outputs[0]), array_of(stored).astype(np.float32))
            node.outputs[0].replace_all_uses_with(weight)
            graph.remove(node, safe=True)
    RemoveUnusedNodesPass()(model)
    ShapeInferencePass()(model)
    if any(output.dtype is None for node in graph for output in node.outputs):
        raise DiffdetError("the types in a graph do not fit together; export the bundle again")
    return model
