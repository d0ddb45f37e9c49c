"""Casts a graph's network to FP16 and leaves its geometry in FP32.

A strongly typed TensorRT engine computes each node in the type of its inputs, so the graph decides.
The network is every layer with weights, pooling, and whatever lies on a path between those. The
image before its normalisation, the time tables, box decoding and the DDIM update lie on
no such path. Normalisations do, but stay in FP32, since their sums of squares overflow first. So does
every node that touches a tensor which calibration saw come near FP16's limit.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..errors import DiffdetError

LAYERS = {"Conv", "Gemm", "MatMul"}
_QUANTISERS = {"QuantizeLinear", "DequantizeLinear"}
_HALF_QUANTISERS_OPSET = 19
_ALWAYS_FP32 = {"LayerNormalization"}
_FLOAT, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16


def _is_map(name: str) -> bool:
    """Whether a graph's input or output is a pyramid level, which crosses between the graphs in FP16."""
    return name[0] == "p" and name[1:].isdigit()


def _data_inputs(node: NodeProto) -> Sequence[str]:
    """The inputs that share the node's own type."""
    if node.domain:
        return node.input[1:]  # pooling takes its boxes first
    return node.input[:1] if node.op_type == "Resize" else node.input


def _reach(start: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    seen, waiting = set(), list(start)
    while waiting:
        if (index := waiting.pop()) not in seen:
            seen.add(index)
            waiting.extend(neighbours(index))
    return seen


def float_tensors(graph: onnx.GraphProto) -> set[str]:
    """The FP32 tensors of a graph whose types have been inferred."""
    described = (*graph.input, *graph.output, *graph.value_info)
    weights = {tensor.name for tensor in graph.initializer if tensor.data_type == _FLOAT}
    return {info.name for info in described if info.type.tensor_type.elem_type == _FLOAT} | weights


def network(graph: onnx.GraphProto) -> set[int]:
    """The indices of the nodes to run in FP16."""
    nodes = graph.node
    quantisers = {i for i, node in enumerate(nodes) if node.op_type in _QUANTISERS}
    floats = float_tensors(graph) | {nodes[i].output[0] for i in quantisers}
    maker = {name: i for i, node in enumerate(nodes) for name in node.output if name in floats}
    users = defaultdict(list)
    for i, node in enumerate(nodes):
        for name in floats.intersection(_data_inputs(node)):
            users[name].append(i)
    layers = {i for i, node in enumerate(nodes) if node.op_type in LAYERS or node.domain}
    after = _reach(layers, lambda i: (user for name in nodes[i].output for user in users[name]))
    ends = layers | {maker[output.name] for output in graph.output if _is_map(output.name)}
    before = _reach(ends, lambda i: (maker[name] for name in _data_inputs(nodes[i]) if name in maker))
    return {i for i in after & before if nodes[i].op_type not in _ALWAYS_FP32} | quantisers


def widen_weights(graph: onnx.GraphProto) -> None:
    """Undo FP16 storage: replace each Cast of an initialiser to FP32 by its result."""
    stored = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == _HALF}
    for node in [n for n in graph.node if n.op_type == "Cast" and n.input[0] in stored]:
        tensor = stored[node.input[0]]
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), node.output[0]))
        graph.node.remove(node)


def narrow(tensor: TensorProto, name: str) -> TensorProto:
    """An FP32 initialiser in FP16."""
    values = numpy_helper.to_array(tensor)
    if (abs(values[np.isfinite(values)]) > np.finfo(np.float16).max).any():
        raise DiffdetError(f"the weight {tensor.name} does not fit in FP16; run 'diffdet calibrate', or use fp32")
    return numpy_helper.from_array(values.astype(np.float16), name)


def load(content: bytes) -> onnx.ModelProto:
    """A stored graph, with FP32 weights and the types of all its tensors."""
    model = onnx.load_from_string(content)
    widen_weights(model.graph)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def cast_to_half(model: onnx.ModelProto, wide: Collection[str] = ()) -> None:
    """Rewrite a model from `load` in place. The tensors named in `wide` stay in FP32."""
    graph, wide = model.graph, set(wide)
    if any(node.op_type in _QUANTISERS for node in graph.node):
        for opset in (*model.opset_import, *(own for function in model.functions for own in function.opset_import)):
            opset.version = opset.version if opset.domain else _HALF_QUANTISERS_OPSET
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == _FLOAT}
    floats = float_tensors(graph)
    narrowed = {i for i in network(graph) if wide.isdisjoint([*graph.node[i].input, *graph.node[i].output])}
    halves = {name for i in narrowed for name in graph.node[i].output if name in floats}
    for info in (*graph.input, *graph.output):
        if _is_map(info.name) and info.name not in wide:
            info.type.tensor_type.elem_type = _HALF
            halves.add(info.name)

    nodes: list[NodeProto] = []
    twins: dict[str, str] = {}

    def typed(name: str, half: bool) -> str:
        if name not in floats or (name in halves) == half:
            return name
        if name not in twins:
            twins[name] = f"{name}.{'fp16' if half else 'fp32'}"
            if name in weights:
                graph.initializer.append(narrow(weights[name], twins[name]))
            else:
                nodes.append(helper.make_node("Cast", [name], [twins[name]], to=_HALF if half else _FLOAT))
        return twins[name]

    for index, node in enumerate(graph.node):
        if node.op_type != "Shape":
            data = set(_data_inputs(node)) if index in narrowed else set()
            node.input[:] = [typed(name, name in data) for name in node.input]
        if node.op_type == "Cast" and index in narrowed:
            node.attribute[0].i = _HALF
        nodes.append(node)
        if index not in narrowed and (name := node.output[0]) in halves:  # a map that is made in FP32
            node.output[0] = f"{name}.made"
            nodes.append(helper.make_node("Cast", [node.output[0]], [name], to=_HALF))

    used = {name for node in nodes for name in node.input}
    rewritten = onnx.GraphProto(node=nodes, initializer=[t for t in graph.initializer if t.name in used])
    for field in ("node", "initializer", "value_info"):
        graph.ClearField(field)  # type: ignore[arg-type]
    graph.MergeFrom(rewritten)
