"""Pooling as a Scan over chunks of boxes, which suits a CPU: the gathered cells never leave its cache.

In a Scan's body, the prefix `turn_` marks the tensors of one iteration. Bundles store these names.
"""

from collections.abc import Sequence

import onnx
import onnx.parser
import torch
from onnx import helper
from torch import Tensor

from ...engine.graphs.templates import boxes_per_chunk
from ...models import pooling
from ...models.spec import PoolSpec
from .dense import window_bounds

_WEIGH_ROWS = """weigh_rows (turn_rows, turn_weights) => (turn_pooled) {
    turn_cells = Gather(TABLE, turn_rows)
    turn_pooled = MatMul(turn_weights, turn_cells)
}"""

# One iteration gathers one box's window from the table, and applies each axis's weights (bins, cells of the map).
_WEIGH_WINDOW = """weigh_window (turn_first, turn_width, turn_top, turn_bottom, turn_left, turn_right, turn_y, turn_x)
=> (turn_pooled) {
    turn_one = Constant<value = int32 {1}>()
    turn_axis = Constant<value = int64[1] {1}>()
    turn_down = Range(turn_top, turn_bottom, turn_one)
    turn_across = Range(turn_left, turn_right, turn_one)
    turn_column = Unsqueeze(turn_down, turn_axis)
    turn_offsets = Mul(turn_column, turn_width)
    turn_starts = Add(turn_offsets, turn_first)
    turn_rows = Add(turn_starts, turn_across)
    turn_cells = Gather(TABLE, turn_rows)
    turn_of_cols = Gather<axis = 1>(turn_x, turn_across)
    turn_narrow = MatMul(turn_of_cols, turn_cells)
    turn_flat = Flatten(turn_narrow)
    turn_of_rows = Gather<axis = 1>(turn_y, turn_down)
    turn_pooled = MatMul(turn_of_rows, turn_flat)
}"""


def _scan(body: str, table: Tensor, scanned: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Record a placeholder node in the traced graph. `as_scan` later replaces it with a Scan of this `body`."""
    return torch.onnx.ops.symbolic(
        f"{pooling.ONNX_DOMAIN}::Scan", [table, *scanned], {"body": body}, dtype=table.dtype, shape=shape, version=1
    )


def as_scan(placeholder: onnx.NodeProto) -> onnx.NodeProto:
    """Return the Scan that a placeholder stands for.

    The body reads the table from the enclosing graph. As a state of the Scan it would be copied in every iteration.
    """
    table, *scanned = placeholder.input
    body = onnx.parser.parse_graph(placeholder.attribute[0].s.decode().replace("TABLE", table))
    return helper.make_node("Scan", scanned, placeholder.output, body=body, num_scan_inputs=len(scanned))


def fixed(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> Tensor:
    """Pool as `dense.fixed` does, a chunk of boxes at a time. Copies of the last box pad the last chunk."""
    count, channels = boxes.shape[0], maps[0].shape[3]
    bins, taps = spec.bins**2, 4 * spec.samples**2
    chunk_size = boxes_per_chunk(bins * taps * channels)
    chunks = (count + chunk_size - 1) // chunk_size
    padded = torch.minimum(torch.arange(chunks * chunk_size), torch.full((), count - 1, dtype=torch.long))
    rows, weights = pooling.taps(maps, boxes[padded], images[padded], spec, (spec.samples, spec.samples))
    scanned = rows.reshape(chunks, chunk_size * bins, taps), weights.reshape(chunks, chunk_size * bins, 1, taps)
    pooled = _scan(_WEIGH_ROWS, pooling.table(maps), scanned, (chunks, chunk_size * bins, 1, channels))
    return pooling.align_orientation(pooled.reshape(chunks * chunk_size, bins, channels)[:count], boxes, spec)


def adaptive(maps: Sequence[Tensor], boxes: Tensor, images: Tensor, spec: PoolSpec) -> Tensor:
    """Pool upright boxes adaptively. That is separable, so each box takes two small products over its window."""
    first_row, height, width, cells = pooling.locate(maps, boxes, images, spec)
    extent = torch.cat([width, height], 1).float()
    low, high = window_bounds(cells, extent)

    # Shapes are (n, xy, bin, sample), with as many samples as the largest box needs.
    centre, side, length = (x[..., None, None] for x in (cells[:, :2], cells[:, 2:], extent))
    count = pooling.adaptive_samples(side, spec)
    sample = torch.arange(torch.where(count > 1, count, 1.0).max().long().item()).float()
    along = (side.new_tensor(range(spec.bins))[:, None] + (sample + 0.5) / count.clamp(min=1)) / spec.bins
    counted = (sample < count).float() / count.clamp(min=1)
    weights = side.new_zeros(boxes.shape[0], 2, spec.bins, torch.sym_max(maps[0].shape[1], maps[0].shape[2]))
    touched, shares = zip(*pooling.axis_taps(centre - 0.5 + side * (along - 0.5), length), strict=True)
    weights = weights.scatter_add(3, torch.cat(touched, 3).long(), torch.cat([x * counted for x in shares], 3))

    (left, top), (right, bottom) = low.int().unbind(1), (high + 1).int().unbind(1)
    scanned = first_row[:, 0], width[:, 0], top, bottom, left, right, weights[:, 1], weights[:, 0]
    return _scan(_WEIGH_WINDOW, pooling.table(maps), scanned, (boxes.shape[0], spec.bins, spec.bins * maps[0].shape[3]))
