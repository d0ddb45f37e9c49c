"""Writes Q/DQ nodes with ONNX Runtime's quantiser: the same scales, placed for TensorRT or for a CPU.

TensorRT wants symmetric INT8 on each layer's inputs and on residual branches, and finds the fusions
itself. ONNX Runtime runs a convolution in integers only if its output and bias are quantised too, and
wants unsigned activations, into which it folds the ReLU. Without VNNI its quick kernels add pairs of
products in 16 bits, so a CPU's weights keep to 7 bits: 2 * 255 * 64 cannot saturate.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.calibrate import TensorData
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

from ..engine.graphs.editing import add_node, add_weight, array_of, inputs_of, name_of, serialise, tidy
from .layers import Layers, integer_chain, residuals, result_of

_SMALLEST = 1e-4  # a range whose scale FP16 still holds
_TAP = ".int8"


def _range(limit: float, unsigned: bool, positive: bool) -> TensorData:
    """Each of these gives the scale limit / 127."""
    step = max(limit, _SMALLEST) / 127
    low, high = (0, 255) if unsigned and positive else (-128, 127) if unsigned else (-127, 127)
    return TensorData(lowest=np.array(low * step, np.float32), highest=np.array(high * step, np.float32))


def _is_positive(value: ir.Value) -> bool:
    producer = value.producer()
    if producer is not None and producer.op_type == "MaxPool":
        return _is_positive(inputs_of(producer)[0])
    return producer is not None and producer.op_type == "Relu"


def _tap(graph: ir.Graph, readers: Collection[tuple[str, str]]) -> None:
    """The quantiser would hand a quantised tensor to all its readers, geometry included. Give these a copy."""
    taps: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        node.name = result_of(node)
        for index, value in enumerate(node.inputs):
            if value is not None and (node.name, value.name) in readers:
                if value not in taps:
                    taps[value] = add_node(graph, "Identity", [value], name_of(value) + _TAP)
                    taps[value].type = value.type
                node.replace_input_with(index, taps[value])


def _untap(graph: ir.Graph, taps: Collection[str]) -> None:
    for node in [node for node in graph if result_of(node) in taps]:
        node.outputs[0].replace_all_uses_with(inputs_of(node)[0])


def _unshare(graph: ir.Graph, layers: Collection[str]) -> None:
    """Give each layer its own weights: ONNX Runtime fails to load integer kernels that share them."""
    seen = set()
    for node in (node for node in graph if result_of(node) in layers):
        for index, value in enumerate(inputs_of(node)):
            if value.is_initializer() and value in seen:
                node.replace_input_with(index, add_weight(graph, f"{value.name}.{result_of(node)}", array_of(value)))
            seen.add(value)


def insert_quantisers(layers: Layers, limits: Mapping[str, float], kept: Collection[str], cpu: bool) -> bytes:
    """The graph with every block but those `kept` in INT8."""
    chosen = layers.chosen(kept)
    if not chosen:
        return serialise(layers.model)
    chain = integer_chain(chosen) if cpu else []
    in_chain = {node.outputs[0] for node in chain}
    read = [*((node, inputs_of(node)[0]) for node in chosen), *residuals(chosen).items()]
    read = [(reader, value) for reader, value in read if value not in in_chain]
    model = layers.model.clone()
    _unshare(model.graph, set(map(result_of, chosen)))
    _tap(model.graph, {(result_of(reader), name_of(value)) for reader, value in read})
    tidy(model)

    taps = {name_of(value) + _TAP: value for _, value in read}
    quantised = {**{name_of(value): value for value in in_chain}, **taps}
    ranges = {name: _range(limits[name_of(value)], cpu, _is_positive(value)) for name, value in quantised.items()}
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
        ir.to_proto(model),
        per_channel=True,
        reduce_range=cpu,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8 if cpu else QuantType.QInt8,
        tensors_range=ranges,
        nodes_to_quantize=list(map(result_of, nodes)),
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        extra_options=options,
    )
    for tap in sorted(taps):
        quantiser.quantize_activation_tensor(tap)
    quantiser.quantize_model()
    model = ir.from_proto(quantiser.model.model)
    _untap(model.graph, taps)
    tidy(model)
    return serialise(model)
