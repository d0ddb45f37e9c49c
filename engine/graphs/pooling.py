"""Finds a head's pooling nodes, and chooses which implementation they use.

A pooling node calls a local function of standard operators. A bundle also defines other forms of that function,
which compute the same and whose names derive from its name. `export.roi_align` writes them all.

Fixed pooling takes a set number of samples in each bin. Adaptive pooling takes more samples in larger boxes.
"""

from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass, RemoveUnusedOpsetsPass

from ...plugins import plugin
from ...plugins.kernels import PoolSpec
from .editing import attributes_of, inputs_of, name_of, producer_of


def cpu_form(function: str) -> str:
    """Return the name of the form of `function` that is fastest on a CPU."""
    return function.replace(plugin.NAME, "CpuScannedRoiAlign")


def dense_form(function: str) -> str:
    """Return the name of adaptive pooling's form without the operator RoiAlign, which TensorRT-RTX lacks."""
    return f"{function}Dense"


def pooling_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the pooling nodes. Each reads the boxes and then the feature maps; `fusing` appends more inputs."""
    return [node for node in model.graph if node.domain == plugin.NAMESPACE]


def pooled_maps(head: ir.Model) -> set[str]:
    """Return the names of the feature maps that the head pools from."""
    return {name_of(value) for node in pooling_nodes(head) for value in inputs_of(node)[1:]}


def spec_of(node: ir.Node) -> PoolSpec:
    """Return the settings that a pooling node holds in its attributes."""
    fields = attributes_of(node)
    fields.pop("dynamic", None)  # only a fused node has this
    fields["strides"] = tuple(fields["strides"])
    return PoolSpec(**fields)


class InlinedPooling(NamedTuple):
    """The nodes that compute an inlined fixed pooling."""

    product: ir.Node  # the MatMul of the weights (bins, 1, taps) and the cells (bins, taps, channels)
    unsqueeze: ir.Node  # gives the weights their middle axis
    gather: ir.Node  # reads the cells from the table of all maps


def _before_cast_like(value: ir.Value, operator: str) -> ir.Node | None:
    cast = producer_of(value, "CastLike")
    return None if cast is None else producer_of(inputs_of(cast)[0], operator)


def inlined_fixed_poolings(graph: ir.Graph) -> list[InlinedPooling]:
    """Return the fixed poolings whose functions have been inlined.

    They are recognised by CastLike, which only a pooling has: it gives both factors of the product the maps' type.
    Adaptive pooling does not match, since its weights have a row for each bin of a box and need no Unsqueeze.
    """
    poolings = []
    for node in graph:
        if node.op_type == "MatMul":
            weights, cells = inputs_of(node)
            unsqueeze, gather = _before_cast_like(weights, "Unsqueeze"), _before_cast_like(cells, "Gather")
            if unsqueeze is not None and gather is not None:
                poolings.append(InlinedPooling(node, unsqueeze, gather))
    return poolings


def use_cpu_form(model: ir.Model) -> None:
    """Make every pooling call the form that is fastest on a CPU."""
    for node in pooling_nodes(model):
        node.op_type = cpu_form(node.op_type)
    RemoveUnusedFunctionsPass()(model)


def use_standard_operators(model: ir.Model) -> None:
    """Inline every pooling, in a form that every TensorRT parses."""
    for node in pooling_nodes(model):
        if not spec_of(node).samples:
            node.op_type = dense_form(node.op_type)
    InlinePass()(model)
    model.functions.clear()
    RemoveUnusedOpsetsPass()(model)


def use_plugin(model: ir.Model) -> None:
    """Make every pooling a plugin node, and remove the functions so that TensorRT's parser cannot choose those."""
    model.functions.clear()
    for node in pooling_nodes(model):
        node.op_type = plugin.NAME
        # The node's domain stands for the namespace only from TensorRT 10.10.
        node.attributes.add(ir.AttrString("plugin_namespace", plugin.NAMESPACE))
        node.attributes.add(ir.AttrString("plugin_version", plugin.VERSION))
