"""Rewrites a bundle's graphs for ONNX Runtime on a CPU. They compute the same, but for rounding."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from .cpu import TABLE
from .editing import FLOAT, add_node, add_weight, array_of, inputs_of, load, name_of, parse, serialise, tidy
from .pooling import pooling_nodes, use_cpu_form
from .products import split_products
from .scans import filter_after, scan_attention, scan_filter
from .templates import sole_reader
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


def _fold_integer_stem(graph: ir.Graph) -> None:
    """Turn a ResNet's first convolution in INT8, 7 x 7 with a stride of 2, into 4 x 4 on blocks of 2 x 2 pixels.

    The integer kernel is slow on only three channels. A canvas always has even sides.
    """
    for conv in [node for node in graph if node.op_type == "Conv"]:
        form = [list(conv.attributes.get_ints(name, ())) for name in ("kernel_shape", "strides", "pads")]
        of_image, of_filters = (value.producer() for value in inputs_of(conv)[:2])
        if form != [[7, 7], [2, 2], [3] * 4] or of_image is None or of_filters is None:
            continue
        quantiser, stored = inputs_of(of_image)[0].producer(), inputs_of(of_filters)[0]
        if quantiser is None or quantiser.op_type != "QuantizeLinear" or not stored.is_initializer():
            continue
        outputs, channels = array_of(stored).shape[:2]
        if channels != 3 or not sole_reader(of_image.outputs[0], "Conv"):
            continue
        name = name_of(conv.outputs[0])
        even = np.pad(array_of(stored), [(0, 0), (0, 0), (1, 0), (1, 0)]).reshape(outputs, channels, 4, 2, 4, 2)
        filters = even.transpose(0, 3, 5, 1, 2, 4).reshape(outputs, 4 * channels, 4, 4)
        of_filters.replace_input_with(0, add_weight(graph, f"{name}.filters", filters))
        blocks = add_node(graph, "SpaceToDepth", inputs_of(quantiser)[:1], f"{name}.blocks", blocksize=2)
        quantiser.replace_input_with(0, blocks)
        for node in (quantiser, of_image, of_filters):
            node.outputs[0].shape = None
        for attribute, values in {"kernel_shape": [4, 4], "strides": [1, 1], "pads": [2, 2, 1, 1]}.items():
            conv.attributes.add(ir.AttrInt64s(attribute, values))


def lower_backbone(content: bytes) -> bytes:
    model = load(content)
    _fold_integer_stem(model.graph)
    _hold_planes(model.graph)
    _match_summed_maps(model.graph)
    use_winograd(model)
    tidy(model)
    return serialise(model)


def pooled_channels(head: ir.Model) -> int:
    """The number of channels of a head's feature maps."""
    shape = inputs_of(pooling_nodes(head)[0])[1].shape
    assert shape is not None and isinstance(shape[3], int)
    return shape[3]


def add_table(model: ir.Model) -> ir.Value:
    """Give a head the input `TABLE`. A pooling of fewer levels reads the start of the same table."""
    table = ir.Value(name=TABLE, type=ir.TensorType(FLOAT), shape=ir.Shape(["cells", pooled_channels(model)]))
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
