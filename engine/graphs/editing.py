"""Reading, writing and small edits of graphs, on onnx_ir."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass, TopologicalSortPass

from ...errors import DiffdetError

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def parse(content: bytes) -> ir.Model:
    return ir.from_proto(onnx.load_from_string(content))


def serialise(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


def name_of(value: ir.Value) -> str:
    assert value.name
    return value.name


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, without the optional ones that it leaves out."""
    return [value for value in node.inputs if value is not None]


def array_of(weight: ir.Value) -> np.ndarray:
    assert weight.const_value is not None
    return weight.const_value.numpy()


def add_weight(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    tensor = ir.tensor(array, name=name)
    weight = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor)
    graph.register_initializer(weight)
    return weight


def add_node(graph: ir.Graph, operator: str, inputs: list[ir.Value], name: str, **attributes: object) -> ir.Value:
    """Append a node, and return its one output. Call `tidy` if an earlier node is to read that."""
    node = ir.node(operator, inputs, attributes, outputs=[ir.Value(name=name)], name=f"{operator}:{name}")  # type: ignore[arg-type]
    graph.append(node)
    return node.outputs[0]


def add_cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType, name: str) -> ir.Value:
    result = add_node(graph, "Cast", [value], name, to=int(dtype))
    result.type, result.shape = ir.TensorType(dtype), value.shape
    return result


def cast_output(graph: ir.Graph, index: int, dtype: ir.DataType) -> None:
    """Give one of the graph's outputs another type, under the same name."""
    output = graph.outputs[index]
    name = name_of(output)
    output.name = f"{name}.made"
    graph.outputs[index] = add_cast(graph, output, dtype, name)


def tidy(model: ir.Model) -> None:
    """Put the nodes in order, and drop the nodes and weights that nothing reads."""
    TopologicalSortPass()(model)
    RemoveUnusedNodesPass()(model)


def load(content: bytes) -> ir.Model:
    """A stored graph, with FP32 weights, and the types and shapes of its tensors."""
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
