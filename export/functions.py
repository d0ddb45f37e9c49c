"""Gives each pooling node a body of standard operators, so that one file runs on any ONNX runtime."""

import onnx
import torch
from onnx import helper
from torch import Tensor

from ..models.pooling import ONNX_DOMAIN, flatten_boxes, table, taps
from ..models.spec import PoolSpec
from .tracing import trace


def _body(spec: PoolSpec, channels: int) -> onnx.ModelProto:
    def pool(boxes: Tensor, *maps: Tensor) -> Tensor:
        indices, weights = taps(maps, *flatten_boxes(boxes), spec, (spec.samples, spec.samples))
        pooled = weights[:, None] @ torch.embedding(table(maps), indices)
        return pooled.reshape(*boxes.shape[:2], spec.bins**2, channels)

    inputs = {"boxes": (torch.ones(2, 3, 5), {0: "batch", 1: "boxes"})}
    for i in range(len(spec.strides)):
        inputs[f"map{i}"] = (torch.ones(2, 4 + 2 * i, 5 + 2 * i, channels), {0: "batch", 1: f"h{i}", 2: f"w{i}"})
    return trace(pool, inputs, ["pooled"])


def _function(name: str, call: onnx.NodeProto, body: onnx.ModelProto) -> onnx.FunctionProto:
    nodes = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body.graph.initializer]
    for node in body.graph.node:
        if node.op_type == "MatMul":  # the weights are worked out in FP32, and then follow the maps' type
            nodes.append(helper.make_node("CastLike", node.input, [f"{node.output[0]}.weights"]))
            node.input[0] = nodes[-1].output[0]
        nodes.append(node)
    inputs, attributes = [tensor.name for tensor in body.graph.input], [a.name for a in call.attribute]
    return helper.make_function(ONNX_DOMAIN, name, inputs, ["pooled"], nodes, body.opset_import, attributes)


def attach_bodies(model: onnx.ModelProto, channels: int) -> None:
    """Define one local function for each distinct setting of the pooling nodes.

    A body is specialised to its setting. The nodes keep the attributes, which the plugin reads.
    """
    names: dict[PoolSpec, str] = {}
    for node in (node for node in model.graph.node if node.domain == ONNX_DOMAIN):
        fields = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        spec = PoolSpec(**{**fields, "strides": tuple(fields["strides"])})
        if spec not in names:
            names[spec] = f"{node.op_type}{len(names)}"
            model.functions.append(_function(names[spec], node, _body(spec, channels)))
        node.op_type = names[spec]
