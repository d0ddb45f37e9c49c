"""Rewrites a bundle's graphs for a CPU. They compute the same, but for rounding."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from .cpu import TABLE
from .editing import FLOAT, inputs_of, load, parse, serialise, tidy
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


def _lower_backbone(content: bytes) -> bytes:
    model = load(content)
    _match_summed_maps(model.graph)
    use_winograd(model)
    tidy(model)
    return serialise(model)


def _take_table(model: ir.Model) -> ir.Value:
    """Make the inlined poolings read their table from an input, so that no step has to build it.

    A pooling of fewer levels reads the start of the same table.
    """
    table = ir.Value(name=TABLE, type=ir.TensorType(FLOAT), shape=ir.Shape(["cells", "channels"]))
    model.graph.inputs.append(table)
    for scan in (node for node in model.graph if node.op_type == "Scan"):
        for node in scan.attributes["body"].as_graph():
            if node.op_type == "Gather" and inputs_of(node)[0].graph is model.graph:
                node.replace_input_with(0, table)
    return table


def _lower_head(content: bytes) -> bytes:
    model = parse(content)
    split_products(model)
    filters = [found for found in map(filter_after, pooling_nodes(model)) if found]
    use_cpu_form(model)
    InlinePass()(model)
    table = _take_table(model)
    for found in filters:
        scan_filter(model, found, table)
    scan_attention(model)
    tidy(model)
    return serialise(model)


LOWERINGS: dict[str, Callable[[bytes], bytes]] = {"backbone": _lower_backbone, "head": _lower_head}
