"""Splits a matrix product's weights instead of its result, which saves copying the result.

This matters for the dynamic weights, the head's largest tensor: one product computes both matrices of every box.
"""

import numpy as np
import onnx_ir as ir

from .editing import add_node, add_weight, array_of, attributes_of, inputs_of, name_of, sort_and_prune

_CONVERSIONS = ("Cast", "QuantizeLinear", "DequantizeLinear")


def _is_weight(value: ir.Value) -> bool:
    """Return whether this is stored in the graph, perhaps in FP16 or INT8 behind the nodes that convert it."""
    producer = value.producer()
    if producer is None:
        return value.is_initializer()
    return producer.op_type in _CONVERSIONS and all(map(_is_weight, inputs_of(producer)))


def _weight_part(graph: ir.Graph, weight: ir.Value, axis: int, index: int, count: int) -> ir.Value:
    """Split a weight into `count` equal parts along `axis`, and return part `index` with its conversion nodes."""
    name, producer = f"{name_of(weight)}.part{index}", weight.producer()
    if name in graph.initializers:  # a scale that both quantisers read
        return graph.initializers[name]
    if producer is None:
        return add_weight(graph, name, np.ascontiguousarray(np.split(array_of(weight), count, axis)[index]))
    stored, *scales = inputs_of(producer)
    inputs = [_weight_part(graph, stored, axis, index, count)]
    for scale in scales:  # Scales and zero points are either per tensor or per output channel.
        inputs.append(_weight_part(graph, scale, 0, index, count) if array_of(scale).size > 1 else scale)
    part = add_node(graph, producer.op_type, inputs, name, **attributes_of(producer))
    part.type = weight.type
    return part


def _splits_a_product(node: ir.Node) -> bool:
    """Return whether this node is the only reader of a Gemm with stored weights, and splits its columns evenly."""
    if node.op_type != "Split" or len(inputs_of(node)) > 1 or node.attributes.get_int("axis") not in (1, -1):
        return False
    whole = inputs_of(node)[0]
    product = whole.producer()
    if product is None or product.op_type != "Gemm" or len(whole.uses()) > 1 or whole.is_graph_output():
        return False
    return all(map(_is_weight, inputs_of(product)[1:]))


def split_products(model: ir.Model) -> None:
    """Replace each Gemm whose result is only split by one Gemm for each part, in place. The parts keep their names."""
    graph = model.graph
    splits = list(filter(_splits_a_product, graph))
    for split in splits:
        product = inputs_of(split)[0].producer()
        assert product is not None
        features, weight, *biases = inputs_of(product)
        column_axis = 0 if product.attributes.get_int("transB") else 1
        attributes = attributes_of(product)
        count = len(split.outputs)
        for index, output in enumerate(split.outputs):
            inputs = [features, _weight_part(graph, weight, column_axis, index, count)]
            inputs += [_weight_part(graph, bias, -1, index, count) for bias in biases]
            part = add_node(graph, "Gemm", inputs, name_of(output), **attributes)
            part.type, part.shape = output.type, output.shape
            output.replace_all_uses_with(part, replace_graph_outputs=True)
        graph.remove(split, safe=True)
    if splits:
        sort_and_prune(model)
