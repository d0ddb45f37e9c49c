"""Writes Q/DQ nodes with ONNX Runtime's quantiser: the same scales, placed for TensorRT or for a CPU.

TensorRT wants symmetric INT8 on each layer's inputs and on residual branches, and finds the fusions
itself. ONNX Runtime runs a convolution in integers only if its output and bias are quantised too, and
wants unsigned activations, into which it folds the ReLU. Without VNNI its quick kernels add pairs of
products in 16 bits, so a CPU's weights keep to 7 bits: 2 * 255 * 64 cannot saturate.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.calibrate import TensorData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

from .layers import Layers

_SMALLEST = 1e-4  # a range whose scale FP16 still holds
_TAP = ".int8"


def _range(limit: float, unsigned: bool, positive: bool) -> TensorData:
    """Each of these gives the scale limit / 127."""
    step = max(limit, _SMALLEST) / 127
    low, high = (0, 255) if unsigned and positive else (-128, 127) if unsigned else (-127, 127)
    return TensorData(lowest=np.array(low * step, np.float32), highest=np.array(high * step, np.float32))


def _tap(graph: onnx.GraphProto, readers: Collection[tuple[str, str]]) -> None:
    """The quantiser would hand a quantised tensor to all its users, geometry included. Give these their own."""
    nodes, tapped = [], set()
    for node in graph.node:
        node.name = node.output[0]
        for index, tensor in enumerate(node.input):
            if (node.name, tensor) in readers:
                node.input[index] = tensor + _TAP
                if tensor not in tapped:
                    nodes.append(helper.make_node("Identity", [tensor], [tensor + _TAP], tensor + _TAP))
                    graph.value_info.append(helper.make_tensor_value_info(tensor + _TAP, onnx.TensorProto.FLOAT, None))
                    tapped.add(tensor)
        nodes.append(node)
    rewritten = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.MergeFrom(rewritten)


def _unshare(graph: onnx.GraphProto, layers: Collection[str]) -> None:
    """Give each layer its own weights: ONNX Runtime fails to load integer kernels that share them."""
    weights, seen = {tensor.name: tensor for tensor in graph.initializer}, set()
    for node in (node for node in graph.node if node.output[0] in layers):
        for index, name in enumerate(node.input):
            if name in weights and name in seen:
                graph.initializer.append(weights[name])
                node.input[index] = graph.initializer[-1].name = f"{name}.{node.output[0]}"
            seen.add(name)


def _untap(graph: onnx.GraphProto) -> None:
    taps = [node for node in graph.node if node.op_type == "Identity" and node.name.endswith(_TAP)]
    sources = {tap.output[0]: tap.input[0] for tap in taps}
    for node in graph.node:
        node.input[:] = [sources.get(name, name) for name in node.input]
    for tap in taps:
        graph.node.remove(tap)


def place(layers: Layers, limits: Mapping[str, float], kept: Collection[str], cpu: bool) -> bytes:
    """The graph with every block but those `kept` in INT8."""
    model, chosen = onnx.ModelProto(), layers.chosen(kept)
    model.CopyFrom(layers.model)
    if not chosen:
        return model.SerializeToString()
    chain = layers.integer_chain(chosen) if cpu else []
    in_chain = {node.output[0] for node in chain}
    readers = {(node.output[0], node.input[0]) for node in chosen}
    readers |= {(add.output[0], other) for add, other in layers.residuals(chosen)}
    readers = {(reader, tensor) for reader, tensor in readers if tensor not in in_chain}
    _unshare(model.graph, {node.output[0] for node in chosen})
    _tap(model.graph, readers)

    def positive(tensor: str) -> bool:
        maker = layers.makers.get(tensor)
        return bool(maker and (maker.op_type == "Relu" or (maker.op_type == "MaxPool" and positive(maker.input[0]))))

    taps = {tensor + _TAP: tensor for _, tensor in readers}
    ranges = {own: _range(limits[t], cpu, positive(t)) for own, t in {**{t: t for t in in_chain}, **taps}.items()}
    options = {
        "ActivationSymmetric": not cpu,
        "WeightSymmetric": True,
        "AddQDQPairToWeight": not cpu,
        "QuantizeBias": cpu,
        "MinimumRealRange": _SMALLEST,
        "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"] + ["Conv"] * (not cpu),
    }
    nodes = [*chosen, *chain]
    quantiser = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=cpu,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8 if cpu else QuantType.QInt8,
        tensors_range=ranges,
        nodes_to_quantize=[node.output[0] for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        extra_options=options,
    )
    for tap in sorted(taps):
        quantiser.quantize_activation_tensor(tap)
    quantiser.quantize_model()
    quantiser.model.topological_sort()
    _untap((model := quantiser.model.model).graph)
    del model.graph.value_info[:]
    return model.SerializeToString()
