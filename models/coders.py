"""From a network's raw outputs to boxes, always in float32."""

import math

import torch
from torch import Tensor

_SIDES = (0.5, 16384.0)  # pixels; a conditional box must stay invertible
_MAX_LOG_GROWTH = math.log(62.5)
_CELL_BOX = 3.0  # the side, in cells, of the box that zero outputs stand for


def refine(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Shift, stretch and turn boxes (..., 5) by deltas (..., 5) given in each box's own frame."""
    deltas = deltas.float()
    sides, angle = boxes[..., 2:4], boxes[..., 4:]
    u, v = (deltas[..., :2] * sides / 2).split(1, -1)
    cos, sin = angle.cos(), angle.sin()
    centre = boxes[..., :2] + torch.cat([u * cos - v * sin, u * sin + v * cos], -1)
    sides = sides * deltas[..., 2:4].clamp(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH).exp()
    return torch.cat([centre, sides.clamp(*_SIDES), angle + deltas[..., 4:]], -1)


def log_shape(boxes: Tensor) -> Tensor:
    """A box's log size, and its log elongation as a vector at twice its angle: (..., 3).

    Unlike (w, h, angle), this is the same for every way of writing one rectangle.
    """
    log_w, log_h = boxes[..., 2].log(), boxes[..., 3].log()
    elongation, angle = (log_w - log_h) / 2, 2 * boxes[..., 4]
    return torch.stack([(log_w + log_h) / 2, elongation * angle.cos(), elongation * angle.sin()], -1)


def from_cells(cells: Tensor, outputs: Tensor) -> Tensor:
    """Boxes from cells (..., 3) = (x, y, stride) and outputs (..., 5) = an offset and a `log_shape`."""
    outputs, stride = outputs.float(), cells[..., 2:]
    size, a, b = outputs[..., 2:].split(1, -1)
    elongation = (a * a + b * b + 1e-8).sqrt()
    growth = torch.cat([size + elongation, size - elongation], -1).clamp(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH)
    sides = (_CELL_BOX * stride * growth.exp()).clamp(*_SIDES)
    return torch.cat([cells[..., :2] + outputs[..., :2] * stride, sides, torch.atan2(b, a) / 2], -1)
