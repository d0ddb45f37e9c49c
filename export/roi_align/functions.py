"""Gives each pooling node a body of standard operators, so that one file runs on any ONNX runtime."""

import copy
import functools
from collections.abc import Callable, Sequence

import onnx
import torch
from onnx import helper
from torch import Tensor

from ...engine.graphs.pooling import cpu_form, dense_form
from ...engine.graphs.templates import MAX_BOXES_PER_CHUNK
from ...models import pooling
from ...models.spec import PoolSpec
from ..tracing import OPSET, trace
from . import dense, scanned

Form = Callable[[Sequence[Tensor], Tensor, Tensor, PoolSpec], Tensor]
"""A form takes the maps, the boxes (n, 5) and their images (n,), and returns n * bins^2 * channels values."""


@functools.cache
def _body(form: Form, spec: PoolSpec, channels: int) -> onnx.ModelProto:
    """Trace one form of pooling. The example has more boxes than one chunk, so that the chunk count stays dynamic."""

    def pool(boxes: Tensor, *maps: Tensor) -> Tensor:
        return form(maps, *pooling.flatten_boxes(boxes), spec).reshape(*boxes.shape[:2], spec.bins**2, channels)

    inputs = {"boxes": (torch.ones(2, MAX_BOXES_PER_CHUNK + 1, 5), {0: "batch", 1: "boxes"})}
    for i in range(len(spec.strides)):
        inputs[f"map{i}"] = (torch.ones(2, 4 + 2 * i, 5 + 2 * i, channels), {0: "batch", 1: f"h{i}", 2: f"w{i}"})
    return trace(pool, inputs, ["pooled"])


def _function(name: str, call: onnx.NodeProto, body: onnx.ModelProto) -> onnx.FunctionProto:
    """Turn a traced `body` into a local function that declares the attributes of the node `call`."""
    nodes = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body.graph.initializer]
    for node in map(copy.deepcopy, body.graph.node):
        if node.op_type == "MatMul":  # The weights are computed in FP32, and then cast to the maps' type.
            for index, factor in enumerate(list(node.input)):
                node.input[index] = f"{node.output[0]}.{index}"
                nodes.append(helper.make_node("CastLike", [factor, "map0"], [node.input[index]]))
        nodes.append(scanned.as_scan(node) if node.domain else node)
    inputs = [tensor.name for tensor in body.graph.input]
    attributes = [attribute.name for attribute in call.attribute]
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_function(pooling.ONNX_DOMAIN, name, inputs, ["pooled"], nodes, opsets, attributes)


def _forms(name: str, spec: PoolSpec) -> dict[str, Form]:
    """Return the forms of the function `name`, by their function names."""
    if spec.samples:
        return {name: dense.fixed, cpu_form(name): scanned.fixed}
    return {name: dense.adaptive_by_level, dense_form(name): dense.adaptive_by_window, cpu_form(name): scanned.adaptive}


def attach_bodies(model: onnx.ModelProto, channels: int) -> None:
    """Define a local function, and its other forms, for each distinct setting of the pooling nodes.

    A body is specialised to its setting. The nodes keep the attributes, which the plugin reads.
    """
    names: dict[PoolSpec, str] = {}
    for node in (node for node in model.graph.node if node.domain == pooling.ONNX_DOMAIN):
        fields = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        spec = PoolSpec(**{**fields, "strides": tuple(fields["strides"])})
        if spec not in names:
            names[spec] = f"{node.op_type}{len(names)}"
            for name, form in _forms(names[spec], spec).items():
                model.functions.append(_function(name, node, _body(form, spec, channels)))
        node.op_type = names[spec]
