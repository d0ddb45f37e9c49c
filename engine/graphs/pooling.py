"""The pooling nodes of a head, and the choice among their forms.

A node calls a local function of standard operators. A bundle defines further functions that compute the same,
under names that follow from that one's; `export.roi_align` writes them.
"""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass, RemoveUnusedOpsetsPass

from ...plugins import plugin
from ...plugins.kernels import PoolSpec
from .editing import inputs_of, name_of


def cpu_form(function: str) -> str:
    """The name of the form that is fastest on a CPU."""
    return function.replace(plugin.NAME, "CpuScannedRoiAlign")


def dense_form(function: str) -> str:
    """The name of adaptive pooling's form without the operator RoiAlign, which TensorRT-RTX lacks."""
    return f"{function}Dense"


def pooling_nodes(model: ir.Model) -> list[ir.Node]:
    """Each reads the boxes and then the feature maps. `fusing` adds to that."""
    return [node for node in model.graph if node.domain == plugin.NAMESPACE]


def pooled_maps(head: ir.Model) -> set[str]:
    """The names of the feature maps, which are the tensors that the head pools from."""
    return {name_of(value) for node in pooling_nodes(head) for value in inputs_of(node)[1:]}


def spec_of(node: ir.Node) -> PoolSpec:
    fields = {name: attribute.value for name, attribute in node.attributes.items() if name != "dynamic"}
    return PoolSpec(**{**fields, "strides": tuple(fields["strides"])})


def use_cpu_form(model: ir.Model) -> None:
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
    """Leave TensorRT's parser no choice between the plugin and a function's body."""
    model.functions.clear()
    for node in pooling_nodes(model):
        node.op_type = plugin.NAME
        # The node's domain stands for the namespace only from TensorRT 10.10.
        node.attributes.add(ir.AttrString("plugin_namespace", plugin.NAMESPACE))
        node.attributes.add(ir.AttrString("plugin_version", plugin.VERSION))
