"""Pooling as a few large operators whose shapes do not depend on data, which any runtime can run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...models import pooling
from ...models.spec import PoolSpec
from ..tracing import OPSET


def fixed(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> Tensor:
    """A fixed number of samples: gather each bin's rows and weigh them."""
    indices, weights = pooling.taps(maps, boxes, images, spec, (spec.samples, spec.samples))
    pooled = weights[:, None] @ torch.embedding(pooling.table(maps), indices)
    return pooling.align_orientation(pooled.reshape(boxes.shape[0], spec.bins**2, -1), boxes, spec)


def adaptive_by_level(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> Tensor:
    """Adaptive sampling of upright boxes by ONNX's RoiAlign. On other levels a box is empty, and gives zeros."""
    levels, parts = pooling.box_levels(boxes, spec)[:, None], []
    corners = torch.cat([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2], 1)
    for level, (cells, stride) in enumerate(zip(maps, spec.strides, strict=True)):
        inputs = [cells.permute(0, 3, 1, 2), torch.where(levels == level, corners, 0.0), images.long()]
        size: dict[str, Any] = {"output_height": spec.bins, "output_width": spec.bins, "spatial_scale": 1 / stride}
        shape = (boxes.shape[0], cells.shape[3], spec.bins, spec.bins)
        parts.append(torch.onnx.ops.symbolic("::RoiAlign", inputs, size, dtype=cells.dtype, shape=shape, version=OPSET))
    return sum(parts[1:], parts[0]).permute(0, 2, 3, 1)


def window_bounds(cells: Tensor, extent: Tensor) -> list[Tensor]:
    """The first and the last cell (n, xy) that upright boxes (n, 4) can touch, on maps of `extent` (n, xy)."""
    edges = cells[:, :2] - cells[:, 2:] / 2 - 0.5, cells[:, :2] + cells[:, 2:] / 2 + 0.5
    return [torch.minimum(torch.where(edge > 0, edge.floor(), 0.0), extent - 1) for edge in edges]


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


def adaptive_by_window(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> Tensor:
    """Adaptive sampling of upright boxes with no shape that depends on data: one product per box.

    Below the top level a box covers at most side^2 cells, so with its margins it fits a window of
    fixed length, however thin it is. On the top level the window holds the whole map.
    """
    first_row, height, width, cells = pooling.locate(maps, boxes, images, spec)
    side = round(2 * spec.finest / spec.strides[0])
    longest = torch.sym_max(maps[0].shape[1], maps[0].shape[2])
    window = torch.sym_max((side + 3) ** 2 + 3 * longest, maps[-1].shape[1] * maps[-1].shape[2])
    extent = torch.cat([width, height], 1).float()
    low, high = window_bounds(cells, extent)
    across = (high - low + 1)[:, :1]
    place = torch.arange(window).float()
    down = ((place + 0.5) / across).floor()
    col, row = low[:, :1] + place - down * across, low[:, 1:] + down
    of_cols = _axis_weights(cells[:, :1], cells[:, 2:3], col, extent[:, :1], spec)
    of_rows = _axis_weights(cells[:, 1:2], cells[:, 3:], row, extent[:, 1:], spec)
    indices = first_row + torch.minimum(row, high[:, 1:]).int() * width + col.int()
    return (of_rows[:, :, None] * of_cols[:, None]).flatten(1, 2) @ torch.embedding(pooling.table(maps), indices)
