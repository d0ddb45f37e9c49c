"""Gives each pooling node a body of standard operators, so that one file runs on any ONNX runtime."""

import copy
import functools
from collections.abc import Callable, Sequence

import onnx
import torch
from onnx import helper
from torch import Tensor

from ...engine.graphs.pooling import cpu_form, dense_form
from ...models import pooling
from ...models.spec import PoolSpec
from ..tracing import OPSET, trace
from . import dense, scanned

Form = Callable[[Sequence[Tensor], Tensor, Tensor, PoolSpec], Tensor]
"""Takes the maps, boxes (n, 5) and their images (n,); gives the RoIs, with n * bins^2 * c values."""


@functools.cache
def _body(form: Form, spec: PoolSpec, channels: int) -> onnx.ModelProto:
    def pool(boxes: Tensor, *maps: Tensor) -> Tensor:
        return form(maps, *pooling.flatten_boxes(boxes), spec).reshape(*boxes.shape[:2], spec.bins**2, channels)

    inputs = {"boxes": (torch.ones(2, scanned.MOST_BOXES + 1, 5), {0: "batch", 1: "boxes"})}
    for i in range(len(spec.strides)):
        inputs[f"map{i}"] = (torch.ones(2, 4 + 2 * i, 5 + 2 * i, channels), {0: "batch", 1: f"h{i}", 2: f"w{i}"})
    return trace(pool, inputs, ["pooled"])


def _function(name: str, call: onnx.NodeProto, body: onnx.ModelProto) -> onnx.FunctionProto:
    nodes = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body.graph.initializer]
    for node in map(copy.deepcopy, body.graph.node):
        if node.op_type == "MatMul":  # weights are worked out in FP32, and then follow the maps' type
            nodes += [
                helper.make_node("CastLike", [x, "map0"], [f"{node.output[0]}.{i}"]) for i, x in enumerate(node.input)
            ]
            node.input[:] = [cast.output[0] for cast in nodes[-2:]]
        nodes.append(scanned.as_scan(node) if node.domain else node)
    inputs, attributes = [tensor.name for tensor in body.graph.input], [a.name for a in call.attribute]
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_function(pooling.ONNX_DOMAIN, name, inputs, ["pooled"], nodes, opsets, attributes)


def attach_bodies(model: onnx.ModelProto, channels: int) -> None:
    """Define a local function, and its other forms, for each distinct setting of the pooling nodes.

    A body is specialised to its setting. The nodes keep the attributes, which the plugin reads.
    """
    names: dict[PoolSpec, str] = {}
    for node in (node for node in model.graph.node if node.domain == pooling.ONNX_DOMAIN):
        fields = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        spec = PoolSpec(**{**fields, "strides": tuple(fields["strides"])})
        if spec not in names:
            name = names[spec] = f"{node.op_type}{len(names)}"
            forms: dict[str, Form] = {name: dense.fixed, cpu_form(name): scanned.fixed}
            if not spec.samples:
                forms = {
                    name: dense.adaptive_by_level,
                    dense_form(name): dense.adaptive_by_window,
                    cpu_form(name): scanned.adaptive,
                }
            model.functions.extend(_function(own, node, _body(form, spec, channels)) for own, form in forms.items())
        node.op_type = names[spec]
