"""Merges the two widening convolutions of a ResNet's first bottleneck, so that only their sum is stored.

conv(x) + conv(y) equals one convolution of x and y concatenated. x and y are the narrow maps, so copying them costs
less than writing a wide map and reading it back. A strided shortcut is left alone: the copy would cost as much as
it saves.
"""

import numpy as np
import onnx_ir as ir

from .editing import add_node, add_weight, array_of, inputs_of, name_of, sort_and_prune


def _keeps_size(node: ir.Node) -> bool:
    """Return whether this is a ReLU, or a convolution whose output has the height and width of its input."""
    if node.op_type != "Conv":
        return node.op_type == "Relu"
    filters = inputs_of(node)[1]
    if not filters.is_initializer():
        return False
    side = array_of(filters).shape[2]
    steps = {*node.attributes.get_ints("strides", [1]), *node.attributes.get_ints("dilations", [1])}
    pads = {2 * pad + 1 for pad in node.attributes.get_ints("pads", [0])}
    return steps == {1} and pads == {side} and array_of(filters).shape[3] == side


def _has_size_of(value: ir.Value, source: ir.Value) -> bool:
    """Return whether `value` is computed from `source` by layers that keep the size.

    Shape inference cannot tell this when the sizes are dynamic.
    """
    while value is not source:
        producer = value.producer()
        if producer is None or not _keeps_size(producer):
            return False
        value = inputs_of(producer)[0]
    return True


def _pointwise_convolution(term: ir.Value) -> ir.Node | None:
    """Return the plain 1 x 1 convolution with a bias that computes this term of a sum, if only the sum reads it."""
    conv = term.producer()
    if conv is None or conv.op_type != "Conv" or len(term.uses()) > 1 or term.is_graph_output():
        return None
    if len(inputs_of(conv)) != 3 or not _keeps_size(conv) or conv.attributes.get_int("group", 1) != 1:
        return None
    _, filters, bias = inputs_of(conv)
    return conv if array_of(filters).shape[2] == 1 and bias.is_initializer() else None


def join_shortcuts(model: ir.Model) -> None:
    """Rewrite a backbone in place. Convolutions in INT8 are left as they are."""
    graph = model.graph
    for add in [node for node in graph if node.op_type == "Add" and not node.outputs[0].is_graph_output()]:
        first, second = map(_pointwise_convolution, inputs_of(add))
        if first is None or second is None:
            continue
        maps, filters, biases = zip(inputs_of(first), inputs_of(second), strict=True)
        joined = np.concatenate([array_of(weight) for weight in filters], 1)
        widens = joined.shape[0] > joined.shape[1]
        if not widens or not (_has_size_of(maps[0], maps[1]) or _has_size_of(maps[1], maps[0])):
            continue
        total = add.outputs[0]
        name = name_of(total)
        both = add_node(graph, "Concat", list(maps), f"{name}.maps", axis=1)
        bias = add_weight(graph, f"{name}.bias", array_of(biases[0]) + array_of(biases[1]))
        result = add_node(graph, "Conv", [both, add_weight(graph, f"{name}.filters", joined), bias], f"{name}.joined")
        result.type, result.shape = total.type, total.shape
        total.replace_all_uses_with(result)
    sort_and_prune(model)
