"""Rewrites a bundle's graphs for ONNX Runtime on a CPU. The results stay the same, apart from rounding."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from .cpu import TABLE
from .editing import (
    FLOAT,
    add_node,
    add_weight,
    array_of,
    inputs_of,
    load,
    name_of,
    parse,
    producer_of,
    redirect,
    serialise,
    sole_reader,
    sort_and_prune,
)
from .pooling import pooling_nodes, use_cpu_form
from .products import split_products
from .scans import filter_after, scan_attention, scan_filter
from .winograd import use_winograd


def _is_dynamic_map(value: ir.Value) -> bool:
    """Return whether this is a map (batch, channels, height, width) whose size depends on the image's."""
    shape = value.shape
    return shape is not None and len(shape) == 4 and shape.is_static(1) and shape.is_dynamic(2) and shape.is_dynamic(3)


def _unify_residual_shapes(graph: ir.Graph) -> None:
    """Give both maps of each sum the same symbolic shape. Only then does ONNX Runtime fuse the Add into a Conv."""
    for node in graph:
        if node.op_type == "Add" and all(map(_is_dynamic_map, inputs_of(node))):
            first, second = sorted(inputs_of(node), key=lambda value: len(value.uses()), reverse=True)
            assert first.shape is not None and second.shape is not None
            if first.shape[1] == second.shape[1]:
                second.shape = first.shape.copy()


def _keep_image_channels_first(graph: ir.Graph) -> None:
    """Insert a Reshape that changes nothing after the image's Transpose, so that the Transpose stays where it is.

    Before an INT8 convolution, ONNX Runtime would move the Transpose past the normalisation. That would then
    broadcast along a last axis of three channels, which is slow.
    """
    casts = [cast for image in graph.inputs if image.dtype == ir.DataType.UINT8 for cast in image.consumers()]
    transposed = [node.outputs[0] for cast in casts for node in cast.successors() if node.op_type == "Transpose"]
    for image in transposed:
        uses, name = image.uses(), name_of(image)
        shape = add_node(graph, "Shape", [image], f"{name}.shape")
        reshaped = add_node(graph, "Reshape", [image, shape], f"{name}.held")
        reshaped.type, reshaped.shape = image.type, image.shape
        redirect(uses, reshaped)


def _rewrite_int8_stem(graph: ir.Graph) -> None:
    """Turn a ResNet's first INT8 convolution, 7 x 7 with a stride of 2, into a 4 x 4 one on blocks of 2 x 2 pixels.

    The integer kernel is slow on only three channels, and the blocks have twelve. A canvas always has even sides.
    """
    for conv in [node for node in graph if node.op_type == "Conv"]:
        geometry = [list(conv.attributes.get_ints(name, ())) for name in ("kernel_shape", "strides", "pads")]
        image_dequantiser = inputs_of(conv)[0].producer()
        filter_dequantiser = inputs_of(conv)[1].producer()
        if geometry != [[7, 7], [2, 2], [3, 3, 3, 3]] or image_dequantiser is None or filter_dequantiser is None:
            continue
        quantiser = producer_of(inputs_of(image_dequantiser)[0], "QuantizeLinear")
        stored = inputs_of(filter_dequantiser)[0]
        if quantiser is None or not stored.is_initializer():
            continue
        outputs, channels = array_of(stored).shape[:2]
        if channels != 3 or not sole_reader(image_dequantiser.outputs[0], "Conv"):
            continue
        name = name_of(conv.outputs[0])
        padded = np.pad(array_of(stored), [(0, 0), (0, 0), (1, 0), (1, 0)]).reshape(outputs, channels, 4, 2, 4, 2)
        filters = padded.transpose(0, 3, 5, 1, 2, 4).reshape(outputs, 4 * channels, 4, 4)
        filter_dequantiser.replace_input_with(0, add_weight(graph, f"{name}.filters", filters))
        blocks = add_node(graph, "SpaceToDepth", [inputs_of(quantiser)[0]], f"{name}.blocks", blocksize=2)
        quantiser.replace_input_with(0, blocks)
        for node in (quantiser, image_dequantiser, filter_dequantiser):
            node.outputs[0].shape = None
        for attribute, values in {"kernel_shape": [4, 4], "strides": [1, 1], "pads": [2, 2, 1, 1]}.items():
            conv.attributes.add(ir.AttrInt64s(attribute, values))


def lower_backbone(content: bytes) -> bytes:
    """Return the stored backbone, rewritten for a CPU."""
    model = load(content)
    _rewrite_int8_stem(model.graph)
    _keep_image_channels_first(model.graph)
    _unify_residual_shapes(model.graph)
    use_winograd(model)
    sort_and_prune(model)
    return serialise(model)


def pooled_channels(head: ir.Model) -> int:
    """Return the number of channels in a head's feature maps."""
    shape = inputs_of(pooling_nodes(head)[0])[1].shape
    assert shape is not None and isinstance(shape[3], int)
    return shape[3]


def add_table(model: ir.Model) -> ir.Value:
    """Add the input `TABLE` to a head, and return it. A pooling over fewer levels reads only the table's first rows."""
    table = ir.Value(name=TABLE, type=ir.TensorType(FLOAT), shape=ir.Shape(["cells", pooled_channels(model)]))
    model.graph.inputs.append(table)
    return table


def _read_table(graph: ir.Graph, table: ir.Value) -> None:
    """Make the inlined poolings gather from the input `table`, so that no step has to concatenate the maps."""
    for scan in (node for node in graph if node.op_type == "Scan"):
        for node in scan.attributes["body"].as_graph():
            if node.op_type == "Gather" and inputs_of(node)[0].graph is graph:
                node.replace_input_with(0, table)


def lower_head(content: bytes) -> bytes:
    """Return the stored head, rewritten for a CPU. It has the extra input `TABLE`."""
    model = parse(content)
    if not pooling_nodes(model):
        return content  # This is not a head. The back end reports that when it checks the inputs.
    split_products(model)
    filters = [nodes for nodes in map(filter_after, pooling_nodes(model)) if nodes is not None]
    table = add_table(model)
    use_cpu_form(model)
    InlinePass()(model)
    _read_table(model.graph, table)
    for nodes in filters:
        scan_filter(model, nodes, table)
    scan_attention(model)
    sort_and_prune(model)
    return serialise(model)
