"""Rewrites a bundle's portable graph into the one that TensorRT parses."""

import onnx
from onnx import helper, inliner

from ...plugins import native
from ..half import cast_to_half, widen_weights
from ..sampling import Shape

DENSE = "Dense"
"""Ends the name of a function's twin that does without the operator RoiAlign, which TensorRT-RTX lacks."""


def lower(graph: bytes, precision: str, plugins: bool) -> onnx.ModelProto:
    """Set the precision, and leave the parser no choice between a plugin and a function's body."""
    model = onnx.load_from_string(graph)
    widen_weights(model.graph)
    if precision == "fp16":
        model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
        cast_to_half(model.graph)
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
