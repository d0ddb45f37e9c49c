"""Rewrites a bundle's portable graph into the one that TensorRT parses."""

from collections.abc import Collection

import onnx
from onnx import helper, inliner

from ...plugins import native
from ..half import cast_to_half, load
from ..sampling import Shape

DENSE = "Dense"
"""Ends the name of a function's twin that does without the operator RoiAlign, which TensorRT-RTX lacks."""


def lower(graph: bytes, precision: str, plugins: bool, wide: Collection[str] = ()) -> onnx.ModelProto:
    """Set the precision, and leave the parser no choice between a plugin and a function's body.

    For INT8, `graph` has its Q/DQ nodes, and the rest of the network is in FP16.
    """
    model = load(graph)
    if precision != "fp32":
        cast_to_half(model, wide)
    if not plugins:
        defined = {function.name for function in model.functions}
        for node in plugin_nodes(model):
            node.op_type += DENSE if node.op_type + DENSE in defined else ""
        model = inliner.inline_local_functions(model)
        del model.functions[:]
        return model
    del model.functions[:]
    for node in plugin_nodes(model):
        node.op_type = native.ROI_ALIGN_PLUGIN
        # The node's domain stands for the namespace only from TensorRT 10.10.
        node.attribute.append(helper.make_attribute("plugin_namespace", native.PLUGIN_NAMESPACE))
        node.attribute.append(helper.make_attribute("plugin_version", native.PLUGIN_VERSION))
    return model


def plugin_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.domain == native.PLUGIN_NAMESPACE]


def input_shapes(model: onnx.ModelProto, shape: Shape) -> dict[str, tuple[int, ...]]:
    """Each input's dimensions. Dynamic ones are named as `Shape`'s fields, over a stride: "height/8"."""

    def length(dim: onnx.TensorShapeProto.Dimension) -> int:
        name, _, stride = dim.dim_param.partition("/")
        return -(-getattr(shape, name) // int(stride or 1)) if name else dim.dim_value

    return {tensor.name: tuple(map(length, tensor.type.tensor_type.shape.dim)) for tensor in model.graph.input}
