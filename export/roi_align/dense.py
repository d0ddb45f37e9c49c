"""Pooling as a few large operators whose shapes do not depend on data, which any runtime can run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...models import pooling
from ...models.spec import PoolSpec
from ..tracing import OPSET


def fixed(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> Tensor:
    """Pool with a fixed number of samples: gather each bin's cells from the table of all maps, and weight them."""
    indices, weights = pooling.taps(maps, boxes, images, spec, (spec.samples, spec.samples))
    pooled = weights[:, None] @ torch.embedding(pooling.table(maps), indices)
    return pooling.align_orientation(pooled.reshape(boxes.shape[0], spec.bins**2, -1), boxes, spec)


def adaptive_by_level(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> Tensor:
    """Pool upright boxes adaptively with ONNX's RoiAlign, once for each level, and add up the results.

    On every level but its own, a box is made empty and so gives zeros.
    """
    levels = pooling.box_levels(boxes, spec)[:, None]
    parts = []
    corners = torch.cat([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2], 1)
    for level, (cells, stride) in enumerate(zip(maps, spec.strides, strict=True)):
        inputs = [cells.permute(0, 3, 1, 2), torch.where(levels == level, corners, 0.0), images.long()]
        fields: dict[str, Any] = {"output_height": spec.bins, "output_width": spec.bins, "spatial_scale": 1 / stride}
        shape = (boxes.shape[0], cells.shape[3], spec.bins, spec.bins)
        parts.append(
            torch.onnx.ops.symbolic("::RoiAlign", inputs, fields, dtype=cells.dtype, shape=shape, version=OPSET)
        )
    return sum(parts[1:], parts[0]).permute(0, 2, 3, 1)


def window_bounds(cells: Tensor, extent: Tensor) -> list[Tensor]:
    """Return the first and the last cell (n, 2) that each upright box can touch, as x and y.

    `cells` (n, 4) holds the boxes as cx, cy, w, h in cells of their maps, and `extent` (n, 2) those maps' sizes.
    """
    edges = cells[:, :2] - cells[:, 2:] / 2 - 0.5, cells[:, :2] + cells[:, 2:] / 2 + 0.5
    return [torch.minimum(torch.where(edge > 0, edge.floor(), 0.0), extent - 1) for edge in edges]


def _axis_weights(centre: Tensor, side: Tensor, cell: Tensor, length: Tensor, spec: PoolSpec) -> Tensor:
    """Return the weight of each of the cells (n, k) in each bin along one axis, as (n, bins, k).

    Adaptive samples lie more than half a cell apart unless a bin has only one, so at most six can touch a cell.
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
    """Pool upright boxes adaptively, with one product for each box and no shape that depends on data.

    Below the top level a box covers at most side^2 cells, so with its margins it fits a window of a fixed number of
    cells, however thin it is. On the top level the window holds the whole map.
    """
    first_row, height, width, cells = pooling.locate(maps, boxes, images, spec)
    side = round(2 * spec.finest / spec.strides[0])
    longest = torch.sym_max(maps[0].shape[1], maps[0].shape[2])
    window = torch.sym_max((side + 3) ** 2 + 3 * longest, maps[-1].shape[1] * maps[-1].shape[2])
    extent = torch.cat([width, height], 1).float()
    low, high = window_bounds(cells, extent)
    across = (high - low + 1)[:, :1]
    offset = torch.arange(window).float()
    down = ((offset + 0.5) / across).floor()
    col, row = low[:, :1] + offset - down * across, low[:, 1:] + down
    col_weights = _axis_weights(cells[:, :1], cells[:, 2:3], col, extent[:, :1], spec)
    row_weights = _axis_weights(cells[:, 1:2], cells[:, 3:], row, extent[:, 1:], spec)
    indices = first_row + torch.minimum(row, high[:, 1:]).int() * width + col.int()
    weights = (row_weights[:, :, None] * col_weights[:, None]).flatten(1, 2)  # (n, bins^2, window)
    return weights @ torch.embedding(pooling.table(maps), indices)
