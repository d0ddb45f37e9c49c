"""Box coders, which turn a network's raw outputs into boxes (..., 5). They always compute in float32."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..geometry import le90

_SIDES = (0.5, 16384.0)  # pixels; a conditional box must stay invertible
MMDET_LOG_GROWTH = (-math.log(62.5), math.log(62.5))
"""The least and the most that one stage adds to the logarithm of a side, in mmdetection's coders."""
_DETECTRON2_LOG_GROWTH = (None, math.log(6250))  # no limit on shrinking
_CELL_BOX = 3.0  # the side, in cells, of the box that zero outputs stand for


def extents(size: Tensor) -> Tensor:
    """Convert image sizes (batch, 2) = (h, w) to (batch, 1, 4) = (w, h, w, h)."""
    height, width = size[:, None].chunk(2, -1)
    return torch.cat([width, height, width, height], -1)


def from_fractions(fractions: Tensor, size: Tensor) -> Tensor:
    """Return upright boxes (batch, n, 5) in pixels, from (cx, cy, w, h) given as fractions of the image's size."""
    return F.pad(fractions * extents(size), (0, 1))


def _grown(sides: Tensor, logs: Tensor) -> Tensor:
    return sides * logs.clamp(*MMDET_LOG_GROWTH).exp()


def _shifted(boxes: Tensor, fractions: Tensor) -> Tensor:
    """Return the centre, moved along the box's axes by fractions (..., 2) of its sides."""
    u, v = (fractions * boxes[..., 2:4]).chunk(2, -1)
    cos, sin = boxes[..., 4:].cos(), boxes[..., 4:].sin()
    return boxes[..., :2] + torch.cat([u * cos - v * sin, u * sin + v * cos], -1)


def refine(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Apply ReDiffDet's five deltas, which shift, stretch and rotate each box in its own frame."""
    deltas = deltas.float()
    sides = _grown(boxes[..., 2:4], deltas[..., 2:4]).clamp(*_SIDES)
    return torch.cat([_shifted(boxes, deltas[..., :2] / 2), sides, boxes[..., 4:] + deltas[..., 4:]], -1)


def upright(boxes: Tensor, deltas: Tensor, log_growth: tuple[float | None, float] = _DETECTRON2_LOG_GROWTH) -> Tensor:
    """Apply the four deltas of DiffusionDet, Sparse R-CNN and the baseline's first stages.

    The last two change the logarithms of the sides, and are clamped to `log_growth`.
    """
    deltas, sides = deltas.float(), boxes[..., 2:4]
    centre = boxes[..., :2].addcmul(sides, deltas[..., :2], value=0.5)
    return torch.cat([centre, sides * deltas[..., 2:].clamp(*log_growth).exp(), boxes[..., 4:]], -1)


def midpoints(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Apply the six deltas with which the baseline turns an upright box into an oriented one.

    Four move and resize the upright box. Two slide the midpoints of its top and right edges, which become corners.
    """
    deltas = deltas.float() * 0.1
    centre = boxes[..., :2] + boxes[..., 2:4] * deltas[..., :2]
    outer_sides = _grown(boxes[..., 2:4], deltas[..., 2:4])
    w, h = (outer_sides / 2).chunk(2, -1)
    top, right = (outer_sides * deltas[..., 4:].clamp(-0.5, 0.5)).chunk(2, -1)
    diagonals = torch.stack([torch.cat([top, -h], -1), torch.cat([w, right], -1)], -2)
    lengths = (diagonals * diagonals).sum(-1, keepdim=True).sqrt()
    # Half-diagonals of equal length span a rectangle, so the shorter one is stretched.
    p, q = (diagonals * (lengths.amax(-2, keepdim=True) / lengths.clamp(min=1e-20))).unbind(-2)
    edges = torch.stack([q - p, q + p], -2)
    sides = (edges * edges).sum(-1).sqrt()
    x, y = torch.where(sides[..., :1] >= sides[..., 1:], edges[..., 0, :], edges[..., 1, :]).chunk(2, -1)
    # The sign mirrors the rectangle. That is a mistake in upstream's code, but its weights were trained with it.
    return le90(torch.cat([centre, sides.amax(-1, keepdim=True), sides.amin(-1, keepdim=True), -torch.atan2(y, x)], -1))


def oriented(boxes: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
    """Apply the five deltas of the baseline's last stage, and clamp the centre to the image."""
    deltas = deltas.float()
    centre = torch.minimum(_shifted(boxes, deltas[..., :2]).clamp(min=0), extents(size)[..., :2] - 1)
    return torch.cat([centre, _grown(boxes[..., 2:4], deltas[..., 2:4]), boxes[..., 4:] + deltas[..., 4:]], -1)


def log_shape(boxes: Tensor) -> Tensor:
    """Return a box's log size, and its log elongation as a vector at twice its angle: (..., 3).

    Unlike (w, h, angle), this is the same for every way of writing one rectangle.
    """
    log_w, log_h = boxes[..., 2].log(), boxes[..., 3].log()
    elongation, angle = (log_w - log_h) / 2, 2 * boxes[..., 4]
    return torch.stack([(log_w + log_h) / 2, elongation * angle.cos(), elongation * angle.sin()], -1)


def from_cells(cells: Tensor, outputs: Tensor) -> Tensor:
    """Return the conditional encoder's boxes (..., 5) for cells (..., 3) = (x, y, stride).

    `outputs` (..., 5) holds the centre's offset in cells, and then the box's `log_shape`.
    """
    outputs, stride = outputs.float(), cells[..., 2:]
    size, a, b = outputs[..., 2:].chunk(3, -1)
    elongation = (a * a + b * b + 1e-8).sqrt()
    sides = _grown(_CELL_BOX * stride, torch.cat([size + elongation, size - elongation], -1)).clamp(*_SIDES)
    return torch.cat([cells[..., :2] + outputs[..., :2] * stride, sides, torch.atan2(b, a) / 2], -1)
