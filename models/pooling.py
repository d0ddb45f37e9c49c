"""Multi-level RoIAlign on channels-last feature maps.

Each bin is a weighted sum of rows of one table that holds every level. `taps` says which rows;
training, the CPU and the body of the ONNX function differ only in how they add them up.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..plugins import plugin
from ..plugins.kernels import MAX_SAMPLES
from .spec import PoolSpec

ONNX_DOMAIN = plugin.NAMESPACE


def box_levels(boxes: Tensor, spec: PoolSpec) -> Tensor:
    """Return the pyramid level of boxes (..., 5): floor(log2(sqrt(w h) / finest + 1e-6)), within range."""
    scale = (boxes[..., 2] * boxes[..., 3]).sqrt() / spec.finest + 1e-6
    steps = boxes.new_tensor([2.0**level for level in range(1, len(spec.strides))])
    return (scale[..., None] >= steps).int().sum(-1, dtype=torch.int32)


def axis_taps(position: Tensor, cells: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the (index, weight) of the two cells round each position, on an axis that has this many `cells`.

    A position up to one cell past the edge takes the edge's value. Beyond that, both weights are zero.
    """
    inside = ((position >= -1) & (position <= cells)).to(position.dtype)
    position = torch.minimum(torch.where(position > 0, position, 0.0), cells - 1)  # also clears NaN
    low = position.floor()
    fraction = (position - low) * inside
    return [(low.int(), inside - fraction), (torch.minimum(low + 1, cells - 1).int(), fraction)]


def locate(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> tuple[Tensor, ...]:
    """Return where boxes (n, 5) pool from. `images` (n,) is each box's index in the batch.

    The results are the first row of each box's map in `table(maps)`, that map's height and its width, each (n, 1), and
    the box's (cx, cy, w, h) in that map's cells.
    """
    levels = box_levels(boxes, spec)
    starts = itertools.accumulate((m.shape[0] * m.shape[1] * m.shape[2] for m in maps), initial=0)
    layout = [(start, m.shape[1], m.shape[2]) for m, start in zip(maps, starts, strict=False)]
    start, height, width = (
        torch.stack([images.new_full((), n) for n in column]).index_select(0, levels)[:, None]
        for column in zip(*layout, strict=True)
    )
    strides = boxes.new_tensor(spec.strides).index_select(0, levels)[:, None]
    return start + images[:, None] * height * width, height, width, boxes[:, :4] / strides


def adaptive_samples(sides: Tensor, spec: PoolSpec) -> Tensor:
    """Return the number of samples per bin, for box sides that are given in cells."""
    return (sides / spec.bins).ceil().clamp(max=MAX_SAMPLES)


def align_orientation(pooled: Tensor, boxes: Tensor, spec: PoolSpec) -> Tensor:
    """RiRoIAlign: turn each field of pooled (n, bins^2, c) with its box (n, 5), so that it ignores rotation."""
    count = spec.orientations
    if count == 1:
        return pooled
    gaps = boxes.new_tensor([[source - output for output in range(count)] for source in range(count)])
    turns = (gaps + boxes[:, 4, None, None] * (count / (2 * math.pi))) / count
    weights = (1 - count * (turns - (turns + 0.5).floor()).abs()).relu()  # (n, source, output)
    return (pooled.reshape(pooled.shape[0], -1, count) @ weights).reshape(pooled.shape)


def taps(
    maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec, grid: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return the rows of `table(maps)` and their weights, both (n * bins^2, 4 * samples).

    `boxes` (n, 5) lie in `images` (n,); each bin has `grid` = (across, down) samples.
    """
    first_row, height, width, cells = locate(maps, boxes, images, spec)

    # Every sample's offset in its box, from -0.5 to 0.5, ordered by bin and then within the bin.
    offsets = [
        (((col + (i + 0.5) / grid[0]) / spec.bins - 0.5), ((row + (j + 0.5) / grid[1]) / spec.bins - 0.5))
        for row in range(spec.bins) for col in range(spec.bins) for j in range(grid[1]) for i in range(grid[0])
    ]  # fmt: skip
    across, down = boxes.new_tensor(offsets).unbind(-1)
    cx, cy, w, h = cells.chunk(4, -1)
    cos, sin, u, v = boxes[:, 4:].cos(), boxes[:, 4:].sin(), across * w, down * h
    cols = axis_taps(cx - 0.5 + u * cos - v * sin, width.to(boxes.dtype))
    rows = axis_taps(cy - 0.5 + u * sin + v * cos, height.to(boxes.dtype))

    per_bin = grid[0] * grid[1]
    starts = [(first_row + row * width, fraction / per_bin) for row, fraction in rows]
    indices = [(start + col).reshape(-1, per_bin) for start, _ in starts for col, _ in cols]
    weights = [(row_weight * col_weight).reshape(-1, per_bin) for _, row_weight in starts for _, col_weight in cols]
    return torch.cat(indices, 1), torch.cat(weights, 1)


def table(maps: Sequence[Tensor]) -> Tensor:
    """Return every cell of every level and image as one table (cells, channels)."""
    return torch.cat([m.flatten(0, 2) for m in maps])


def flatten_boxes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return boxes (batch, n, 5) as (batch * n, 5), and the index of the image that each belongs to."""
    images = torch.arange(boxes.shape[0], dtype=torch.int32, device=boxes.device)
    return boxes.flatten(0, 1), images[:, None].expand(boxes.shape[:2]).flatten()


def _pool_in_torch(maps: Sequence[Tensor], boxes: Tensor, spec: PoolSpec) -> Tensor:
    cells = table(maps).to(boxes.dtype)
    flat, images = flatten_boxes(boxes)

    def pool(chosen: Tensor | slice, grid: tuple[int, int]) -> Tensor:
        indices, weights = taps(maps, flat[chosen], images[chosen], spec, grid)
        pooled = F.embedding_bag(indices, cells, per_sample_weights=weights, mode="sum")
        return pooled.unflatten(0, (-1, spec.bins**2))

    if spec.samples:
        pooled = pool(slice(None), (spec.samples, spec.samples))
    else:
        _, _, _, boxes_in_cells = locate(maps, flat, images, spec)
        grids = adaptive_samples(boxes_in_cells[:, 2:], spec).long()
        pooled = cells.new_zeros(len(flat), spec.bins**2, cells.shape[1])
        for grid in grids[(grids > 0).all(1)].unique(dim=0):
            chosen = (grids == grid).all(1)
            pooled[chosen] = pool(chosen, (int(grid[0]), int(grid[1])))
    return align_orientation(pooled, flat, spec).unflatten(0, boxes.shape[:2]).to(maps[0].dtype)


def roi_align(maps: Sequence[Tensor], boxes: Tensor, spec: PoolSpec) -> Tensor:
    """Pool maps (batch, h, w, c) under boxes (batch, n, 5) into (batch, n, bins^2, c).

    Boxes are in input pixels, with the half-cell offset of `aligned=True` and no minimum size.
    Upright boxes have the angle 0. Bins are row-major, with columns along the w side.
    """
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic(
            f"{ONNX_DOMAIN}::{plugin.NAME}",
            [boxes, *maps],
            {**asdict(spec), "strides": list(spec.strides)},
            dtype=maps[0].dtype,
            shape=(boxes.shape[0], boxes.shape[1], spec.bins**2, maps[0].shape[3]),
            version=1,
        )
    return _pool_in_torch(maps, boxes, spec)


@dataclass
class Pooling:
    """One stage's pooling, which is computed when `rois` is first read. Subclasses use other implementations."""

    maps: Sequence[Tensor]
    boxes: Tensor
    spec: PoolSpec

    @functools.cached_property
    def rois(self) -> Tensor:
        return roi_align(self.maps, self.boxes, self.spec)
