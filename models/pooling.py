"""Multi-level RoIAlign on channels-last feature maps.

Each bin is a weighted sum of rows of one table that holds every level. `taps` says which rows;
training, the CPU and the body of the ONNX function differ only in how they add them up.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..plugins import native
from .spec import PoolSpec

ONNX_DOMAIN = "diffdet"


def box_levels(boxes: Tensor, spec: PoolSpec) -> Tensor:
    """The pyramid level of boxes (..., 5): floor(log2(sqrt(w h) / finest + 1e-6)), within range."""
    scale = (boxes[..., 2] * boxes[..., 3]).sqrt() / spec.finest + 1e-6
    steps = boxes.new_tensor([2.0**level for level in range(1, len(spec.strides))])
    return (scale[..., None] >= steps).int().sum(-1, dtype=torch.int32)


def _axis_taps(position: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Two cells (..., 2) and their weights. Up to a cell past the edge repeats it; beyond is zero."""
    inside = ((position >= -1) & (position <= cells)).to(position.dtype)
    position = torch.minimum(torch.where(position > 0, position, 0.0), cells - 1)  # also clears NaN
    low = position.floor()
    share = (position - low) * inside
    return torch.stack([low, torch.minimum(low + 1, cells - 1)], -1).int(), torch.stack([inside - share, share], -1)


def taps(
    maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec, grid: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Rows of `table(maps)` and their weights, both (n * bins^2, 4 * samples).

    `boxes` (n, 5) lie in `images` (n,); each bin has `grid` = (across, down) samples.
    """
    levels = box_levels(boxes, spec).long()
    starts = itertools.accumulate((m.shape[0] * m.shape[1] * m.shape[2] for m in maps), initial=0)
    layout = [(start, m.shape[1], m.shape[2]) for m, start in zip(maps, starts, strict=False)]
    start, height, width = (
        torch.stack([images.new_full((), n) for n in column])[levels][:, None] for column in zip(*layout, strict=True)
    )
    first_row = start + images[:, None] * height * width

    # Every sample's place in its box, from -0.5 to 0.5, ordered by bin and then within the bin.
    places = [
        (((col + (i + 0.5) / grid[0]) / spec.bins - 0.5), ((row + (j + 0.5) / grid[1]) / spec.bins - 0.5))
        for row in range(spec.bins) for col in range(spec.bins) for j in range(grid[1]) for i in range(grid[0])
    ]  # fmt: skip
    across, down = boxes.new_tensor(places).unbind(-1)
    cx, cy, w, h = (boxes[:, :4] / boxes.new_tensor(spec.strides)[levels][:, None]).split(1, -1)
    cos, sin, u, v = boxes[:, 4:].cos(), boxes[:, 4:].sin(), across * w, down * h
    cols, col_weights = _axis_taps(cx - 0.5 + u * cos - v * sin, width.to(boxes.dtype))
    rows, row_weights = _axis_taps(cy - 0.5 + u * sin + v * cos, height.to(boxes.dtype))

    per_bin = grid[0] * grid[1]
    indices = (first_row[..., None] + rows * width[..., None])[..., None] + cols[..., None, :]
    weights = (row_weights / per_bin)[..., None] * col_weights[..., None, :]
    return indices.reshape(-1, 4 * per_bin), weights.reshape(-1, 4 * per_bin)


def table(maps: Sequence[Tensor]) -> Tensor:
    """Every cell of every level and image, (cells, channels)."""
    return torch.cat([m.flatten(0, 2) for m in maps])


def flatten_boxes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Boxes (batch, n, 5) as one list, and the image that each belongs to."""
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
        strides = flat.new_tensor(spec.strides)[box_levels(flat, spec)]
        grids = (flat[:, 2:4] / strides[:, None] / spec.bins).ceil().clamp(max=native.MAX_SAMPLES).long()
        pooled = cells.new_zeros(len(flat), spec.bins**2, cells.shape[1])
        for grid in grids[(grids > 0).all(1)].unique(dim=0):
            chosen = (grids == grid).all(1)
            pooled[chosen] = pool(chosen, (int(grid[0]), int(grid[1])))
    return pooled.unflatten(0, boxes.shape[:2]).to(maps[0].dtype)


def pool_with_kernel(maps: Sequence[Tensor], boxes: Tensor, spec: PoolSpec) -> Tensor:
    """`roi_align` through the native library: the CUDA kernel, or on a CPU its host twin."""
    maps, boxes = [m.contiguous() for m in maps], boxes.float().contiguous()
    pooled = maps[0].new_empty(*boxes.shape[:2], spec.bins**2, maps[0].shape[3])
    native.roi_align(
        [native.Level(m.data_ptr(), m.shape[1], m.shape[2], s) for m, s in zip(maps, spec.strides, strict=True)],
        boxes.data_ptr(),
        pooled.data_ptr(),
        batch=boxes.shape[0],
        boxes_per_image=boxes.shape[1],
        channels=pooled.shape[3],
        bins=spec.bins,
        samples=spec.samples,
        finest=spec.finest,
        orientations=1,
        half={torch.float16: True, torch.float32: False}[pooled.dtype],
        stream=torch.cuda.current_stream().cuda_stream if boxes.is_cuda else None,
    )
    return pooled


def roi_align(maps: Sequence[Tensor], boxes: Tensor, spec: PoolSpec) -> Tensor:
    """Pool maps (batch, h, w, c) under boxes (batch, n, 5) into (batch, n, bins^2, c).

    Boxes are in input pixels, with the half-cell offset of `aligned=True` and no minimum size.
    Upright boxes have the angle 0. Bins are row-major, with columns along the w side.
    """
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic(
            f"{ONNX_DOMAIN}::{native.ROI_ALIGN_PLUGIN}",
            [boxes, *maps],
            {
                "strides": list(spec.strides),
                "bins": spec.bins,
                "samples": spec.samples,
                "finest": spec.finest,
                "orientations": 1,
            },
            dtype=maps[0].dtype,
            shape=(boxes.shape[0], boxes.shape[1], spec.bins**2, maps[0].shape[3]),
            version=1,
        )
    if boxes.is_cuda and not torch.is_grad_enabled() and native.is_built():
        return pool_with_kernel(maps, boxes, spec)
    return _pool_in_torch(maps, boxes, spec)
