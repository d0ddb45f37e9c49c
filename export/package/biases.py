"""Keeps ONNX Runtime from breaking an INT8 graph that has FP16 scales.

ONNX Runtime quantises the bias of a layer between Q/DQ nodes by the product of two scales. FP16 cannot hold that
product, and the model then detects nothing. A bias in a separate Add is left alone.
"""

import onnx_ir as ir

from ...engine.graphs.editing import (
    add_node,
    add_weight,
    array_of,
    inputs_of,
    name_of,
    producer_of,
    redirect,
    sort_and_prune,
)


def separate_biases(model: ir.Model) -> None:
    """Move the bias of every quantised convolution and Gemm into an Add after it, in place."""
    graph = model.graph
    for layer in [node for node in graph if node.op_type in ("Conv", "Gemm") and len(inputs_of(node)) == 3]:
        _, weight, bias = inputs_of(layer)
        if producer_of(weight, "DequantizeLinear") is None or not bias.is_initializer():
            continue
        result = layer.outputs[0]
        name, uses = name_of(result), result.uses()
        values = array_of(bias).reshape(-1, 1, 1) if layer.op_type == "Conv" else array_of(bias)
        layer.resize_inputs(2)
        result.name = f"{name}.unbiased"
        biased = add_node(graph, "Add", [result, add_weight(graph, f"{name}.bias", values)], name)
        biased.type, biased.shape = result.type, result.shape
        redirect(uses, biased)
        if result.is_graph_output():
            graph.outputs[graph.outputs.index(result)] = biased
    sort_and_prune(model)
