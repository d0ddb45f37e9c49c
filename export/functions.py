"""Gives each pooling node a body of standard operators, so that one file runs on any ONNX runtime."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor

from ..engine.tensorrt.lowering import DENSE
from ..models import pooling
from ..models.spec import PoolSpec
from .tracing import OPSET, trace

Form = Callable[[Sequence[Tensor], Tensor, Tensor, PoolSpec], Tensor]
"""Takes the maps, boxes (n, 5) and their images (n,); gives the RoIs, with n * bins^2 * c values."""


def _weighted_rows(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> Tensor:
    """A fixed number of samples: gather each bin's rows and weigh them."""
    indices, weights = pooling.taps(maps, boxes, images, spec, (spec.samples, spec.samples))
    pooled = weights[:, None] @ torch.embedding(pooling.table(maps), indices)
    return pooling.align_orientation(pooled.reshape(boxes.shape[0], spec.bins**2, -1), boxes, spec)


def _adaptive_by_level(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> Tensor:
    """Adaptive sampling of upright boxes by ONNX's RoiAlign. On other levels a box is empty, and gives zeros."""
    levels, parts = pooling.box_levels(boxes, spec)[:, None], []
    corners = torch.cat([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2], 1)
    for level, (cells, stride) in enumerate(zip(maps, spec.strides, strict=True)):
        inputs = [cells.permute(0, 3, 1, 2), torch.where(levels == level, corners, 0.0), images.long()]
        size: dict[str, Any] = {"output_height": spec.bins, "output_width": spec.bins, "spatial_scale": 1 / stride}
        shape = (boxes.shape[0], cells.shape[3], spec.bins, spec.bins)
        parts.append(torch.onnx.ops.symbolic("::RoiAlign", inputs, size, dtype=cells.dtype, shape=shape, version=OPSET))
    return sum(parts[1:], parts[0]).permute(0, 2, 3, 1)


def _axis_weights(centre: Tensor, side: Tensor, cell: Tensor, length: Tensor, spec: PoolSpec) -> Tensor:
    """What each of the cells (n, k) adds to each bin along one axis, as (n, bins, k).

    Adaptive samples lie over half a cell apart unless a bin has only one, so six candidates cover
    all that can touch a cell.
    """
    centre, side, cell, length = (x[:, None, :, None] for x in (centre, side, cell, length))
    count = pooling.adaptive_samples(side, spec)
    spacing = (side / spec.bins / count.clamp(min=1)).clamp(min=1e-9)
    first = centre - 0.5 - side / 2 + side / spec.bins * side.new_tensor(range(spec.bins))[:, None, None] + spacing / 2
    sample = ((cell - 1 - first) / spacing).floor().clamp(min=0) + side.new_tensor(range(6))
    position = first + sample * spacing
    counted = (sample < count) & (position >= -1) & (position <= length)
    share = (1 - (torch.minimum(position.clamp(min=0), length - 1) - cell).abs()).relu()
    return (torch.where(counted, share, 0.0) / count.clamp(min=1)).sum(-1)


def _adaptive_by_window(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> Tensor:
    """Adaptive sampling of upright boxes with no shape that depends on data: one product per box.

    Below the top level a box covers at most side^2 cells, so with its margins it fits a window of
    fixed length, however thin it is. On the top level the window holds the whole map.
    """
    first_row, height, width, cells = pooling.place(maps, boxes, images, spec)
    side = round(2 * spec.finest / spec.strides[0])
    longest = torch.sym_max(maps[0].shape[1], maps[0].shape[2])
    window = torch.sym_max((side + 3) ** 2 + 3 * longest, maps[-1].shape[1] * maps[-1].shape[2])
    extent = torch.cat([width, height], 1).float()
    low, high = (
        torch.minimum(torch.where(edge > 0, edge.floor(), 0.0), extent - 1)
        for edge in (cells[:, :2] - cells[:, 2:] / 2 - 0.5, cells[:, :2] + cells[:, 2:] / 2 + 0.5)
    )
    across = (high - low + 1)[:, :1]
    place = torch.arange(window).float()
    down = ((place + 0.5) / across).floor()
    col, row = low[:, :1] + place - down * across, low[:, 1:] + down
    of_cols = _axis_weights(cells[:, :1], cells[:, 2:3], col, extent[:, :1], spec)
    of_rows = _axis_weights(cells[:, 1:2], cells[:, 3:], row, extent[:, 1:], spec)
    indices = first_row + torch.minimum(row, high[:, 1:]).int() * width + col.int()
    return (of_rows[:, :, None] * of_cols[:, None]).flatten(1, 2) @ torch.embedding(pooling.table(maps), indices)


@functools.cache
def _body(form: Form, spec: PoolSpec, channels: int) -> onnx.ModelProto:
    def pool(boxes: Tensor, *maps: Tensor) -> Tensor:
        return form(maps, *pooling.flatten_boxes(boxes), spec).reshape(*boxes.shape[:2], spec.bins**2, channels)

    inputs = {"boxes": (torch.ones(2, 3, 5), {0: "batch", 1: "boxes"})}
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
        nodes.append(node)
    inputs, attributes = [tensor.name for tensor in body.graph.input], [a.name for a in call.attribute]
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_function(pooling.ONNX_DOMAIN, name, inputs, ["pooled"], nodes, opsets, attributes)


def attach_bodies(model: onnx.ModelProto, channels: int) -> None:
    """Define one local function for each distinct setting of the pooling nodes.

    A body is specialised to its setting. The nodes keep the attributes, which the plugin reads.
    """
    names: dict[PoolSpec, str] = {}
    for node in (node for node in model.graph.node if node.domain == pooling.ONNX_DOMAIN):
        fields = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        spec = PoolSpec(**{**fields, "strides": tuple(fields["strides"])})
        if spec not in names:
            name = names[spec] = f"{node.op_type}{len(names)}"
            form = _weighted_rows if spec.samples else _adaptive_by_level
            model.functions.append(_function(name, node, _body(form, spec, channels)))
            if not spec.samples:
                model.functions.append(_function(name + DENSE, node, _body(_adaptive_by_window, spec, channels)))
        node.op_type = names[spec]
