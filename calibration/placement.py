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

from ..engine.graphs.editing import add_node, add_weight, array_of, inputs_of, name_of, serialise, sort_and_prune
from .layers import Layers, integer_chain, output_name, residuals

_MIN_RANGE = 1e-4  # the scale of a smaller range would be lost in FP16
_COPY_SUFFIX = ".int8"


def _range(limit: float, unsigned: bool, positive: bool) -> TensorData:
    """Return the range from which the quantiser derives the scale limit / 127, whatever the integer type."""
    step = max(limit, _MIN_RANGE) / 127
    if not unsigned:
        low, high = -127, 127
    elif positive:
        low, high = 0, 255
    else:
        low, high = -128, 127
    return TensorData(lowest=np.array(low * step, np.float32), highest=np.array(high * step, np.float32))


def _is_positive(value: ir.Value) -> bool:
    """Return whether a tensor comes from a ReLU, perhaps through max pooling, and so is never negative."""
    producer = value.producer()
    if producer is not None and producer.op_type == "MaxPool":
        return _is_positive(inputs_of(producer)[0])
    return producer is not None and producer.op_type == "Relu"


def _insert_copies(graph: ir.Graph, readers: Collection[tuple[str, str]]) -> None:
    """Make each (node, tensor) in `readers` read an Identity copy of the tensor, which alone is quantised.

    The quantiser would otherwise hand the quantised tensor to all its readers, box geometry included.
    """
    copies: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        node.name = output_name(node)
        for index, value in enumerate(node.inputs):
            if value is not None and (node.name, value.name) in readers:
                if value not in copies:
                    copies[value] = add_node(graph, "Identity", [value], name_of(value) + _COPY_SUFFIX)
                    copies[value].type = value.type
                node.replace_input_with(index, copies[value])


def _remove_copies(graph: ir.Graph, copies: Collection[str]) -> None:
    """Bypass the Identity nodes that `_insert_copies` added."""
    for node in [node for node in graph if output_name(node) in copies]:
        node.outputs[0].replace_all_uses_with(inputs_of(node)[0])


def _unshare_weights(graph: ir.Graph, layers: Collection[str]) -> None:
    """Give each layer its own weights: ONNX Runtime fails to load integer kernels that share them."""
    seen = set()
    for node in (node for node in graph if output_name(node) in layers):
        for index, value in enumerate(inputs_of(node)):
            if value.is_initializer() and value in seen:
                node.replace_input_with(index, add_weight(graph, f"{value.name}.{output_name(node)}", array_of(value)))
            seen.add(value)


def insert_quantisers(layers: Layers, limits: Mapping[str, float], kept: Collection[str], cpu: bool) -> bytes:
    """Return the serialised graph with Q/DQ nodes in every block that is not `kept` in floating point."""
    int8_layers = layers.int8_layers(kept)
    if not int8_layers:
        return serialise(layers.model)
    chain = integer_chain(int8_layers) if cpu else []
    in_chain = {node.outputs[0] for node in chain}
    reads = [(layer, inputs_of(layer)[0]) for layer in int8_layers] + list(residuals(int8_layers).items())
    reads = [(reader, value) for reader, value in reads if value not in in_chain]
    model = layers.model.clone()
    _unshare_weights(model.graph, set(map(output_name, int8_layers)))
    _insert_copies(model.graph, {(output_name(reader), name_of(value)) for reader, value in reads})
    sort_and_prune(model)

    copies = {name_of(value) + _COPY_SUFFIX: value for _, value in reads}
    quantised = {name_of(value): value for value in in_chain} | copies
    ranges = {name: _range(limits[name_of(value)], cpu, _is_positive(value)) for name, value in quantised.items()}
    options = {
        "ActivationSymmetric": not cpu,
        "WeightSymmetric": True,
        "AddQDQPairToWeight": not cpu,
        "QuantizeBias": cpu,
        "MinimumRealRange": _MIN_RANGE,
        "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"] if cpu else ["Gemm", "MatMul", "Conv"],
    }
    nodes = [*int8_layers, *chain]
    quantiser = QDQQuantizer(
        ir.to_proto(model),
        per_channel=True,
        reduce_range=cpu,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8 if cpu else QuantType.QInt8,
        tensors_range=ranges,
        nodes_to_quantize=list(map(output_name, nodes)),
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        extra_options=options,
    )
    for name in sorted(copies):
        quantiser.quantize_activation_tensor(name)
    quantiser.quantize_model()
    model = ir.from_proto(quantiser.model.model)
    _remove_copies(model.graph, copies)
    sort_and_prune(model)
    return serialise(model)
