"""Rewrites a bundle's graphs for ONNX Runtime on a CPU. They compute the same, but for rounding."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from .cpu import TABLE
from .editing import FLOAT, add_node, inputs_of, load, name_of, parse, serialise, tidy
from .pooling import pooling_nodes, use_cpu_form
from .products import split_products
from .scans import filter_after, scan_attention, scan_filter
from .winograd import use_winograd


def _has_open_size(value: ir.Value) -> bool:
    """Whether it is a map (batch, channels, height, width) whose size follows the image's."""
    shape = value.shape
    return shape is not None and len(shape) == 4 and shape.is_static(1) and shape.is_dynamic(2) and shape.is_dynamic(3)


def _match_summed_maps(graph: ir.Graph) -> None:
    """Name the sides of summed maps alike. Only then does ONNX Runtime add a residual inside its convolution."""
    for node in graph:
        if node.op_type == "Add" and all(map(_has_open_size, inputs_of(node))):
            first, second = sorted(inputs_of(node), key=lambda value: len(value.uses()), reverse=True)
            assert first.shape is not None and second.shape is not None
            if first.shape[1] == second.shape[1]:
                second.shape = first.shape.copy()


def _hold_planes(graph: ir.Graph) -> None:
    """Keep the image in planes while it is normalised, by a Reshape that changes nothing.

    Before an INT8 convolution ONNX Runtime would move the Transpose on, and it broadcasts slowly along three channels.
    """
    casts = [cast for image in graph.inputs if image.dtype == ir.DataType.UINT8 for cast in image.consumers()]
    for planes in [node.outputs[0] for cast in casts for node in cast.successors() if node.op_type == "Transpose"]:
        readers, name = planes.uses(), name_of(planes)
        held = add_node(graph, "Reshape", [planes, add_node(graph, "Shape", [planes], f"{name}.shape")], f"{name}.held")
        held.type, held.shape = planes.type, planes.shape
        for reader, index in readers:
            reader.replace_input_with(index, held)


def lower_backbone(content: bytes) -> bytes:
    model = load(content)
    _hold_planes(model.graph)
    _match_summed_maps(model.graph)
    use_winograd(model)
    tidy(model)
    return serialise(model)


def add_table(model: ir.Model) -> ir.Value:
    """Give a head the input `TABLE`. A pooling of fewer levels reads the start of the same table."""
    maps = inputs_of(pooling_nodes(model)[0])[1:]
    assert maps[0].shape is not None
    table = ir.Value(name=TABLE, type=ir.TensorType(FLOAT), shape=ir.Shape(["cells", maps[0].shape[3]]))
    model.graph.inputs.append(table)
    return table


def _read_table(graph: ir.Graph, table: ir.Value) -> None:
    """Make the Scans of the inlined poolings read the table that they are given, so that no step has to build it."""
    for scan in (node for node in graph if node.op_type == "Scan"):
        for node in scan.attributes["body"].as_graph():
            if node.op_type == "Gather" and inputs_of(node)[0].graph is graph:
                node.replace_input_with(0, table)


def lower_head(content: bytes) -> bytes:
    model = parse(content)
    if not pooling_nodes(model):
        return content  # not a head, which the back end will say
    split_products(model)
    filters = [found for found in map(filter_after, pooling_nodes(model)) if found]
    table = add_table(model)
    use_cpu_form(model)
    InlinePass()(model)
    _read_table(model.graph, table)
    for found in filters:
        scan_filter(model, found, table)
    scan_attention(model)
    tidy(model)
    return serialise(model)
