"""DiffusionDet's objective: box noising, dynamic-k matching, and focal, L1 and GIoU losses.

DiffusionDet-O treats an oriented box as the upright one of the same centre and sides, and adds a
loss on its angle bins.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.coders import extents, from_fractions
from ..models.diffusiondet import ANGLE_BINS, DiffusionDet
from .batches import Batch
from .losses import Match, cheapest, class_cost, class_loss, diffuse, mixed_precision, stack_stages
from .presets import Recipe

_CANDIDATES = 5  # an object takes as many predictions as the sum of this many best IoUs
_CENTRE_RADIUS = 2.5
_ANGLE_SIGMA = 6.0  # bins
# Upstream's weight is 2, on a window that a slip scales by 1/72. Ours peaks at 1, so the weight takes that factor.
_ANGLE_WEIGHT = 2.0 / 72


def _xyxy(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2] - boxes[..., 2:4] / 2, boxes[..., :2] + boxes[..., 2:4] / 2], -1)


def generalised_iou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and GIoU of boxes (..., 5) that broadcast, with their angles ignored."""
    (low_a, high_a), (low_b, high_b) = _xyxy(a).split(2, -1), _xyxy(b).split(2, -1)
    inner = (torch.minimum(high_a, high_b) - torch.maximum(low_a, low_b)).clamp(min=0)
    outer = torch.maximum(high_a, high_b) - torch.minimum(low_a, low_b)
    shared, hull = inner[..., 0] * inner[..., 1], outer[..., 0] * outer[..., 1]
    union = a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - shared
    return shared / union, shared / union - 1 + union / hull


def angle_targets(angles: Tensor) -> Tensor:
    """A Gaussian window (..., 180) round each angle's bin, which wraps round at 90 degrees."""
    true_bin = ((angles / math.pi + 0.5) * ANGLE_BINS).floor()[..., None]
    gaps = (torch.arange(ANGLE_BINS, device=angles.device) - true_bin + ANGLE_BINS / 2) % ANGLE_BINS - ANGLE_BINS / 2
    return (-(gaps**2) / (2 * _ANGLE_SIGMA**2)).exp()


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, angles: Tensor | None, batch: Batch, recipe: Recipe) -> Match:
    """Dynamic-k matching. Every object gets a prediction while there are enough."""
    objects, real, scale = batch.boxes, (batch.labels >= 0)[:, None], extents(batch.sizes)
    iou, giou = generalised_iou(boxes[:, :, None], objects[:, None])
    label_logits = logits.gather(2, batch.labels.clamp(min=0)[:, None].expand_as(iou))
    distance = torch.cdist(_xyxy(boxes) / scale, _xyxy(objects) / scale, p=1)
    cost = recipe.weights[0] * class_cost(label_logits) + recipe.weights[1] * distance - recipe.weights[2] * giou
    if angles is not None:  # binary cross-entropy over the bins, for every pair at once
        agreement = angles @ angle_targets(objects[..., 4]).transpose(1, 2)
        cost += _ANGLE_WEIGHT * (F.softplus(angles).sum(2, keepdim=True) - agreement)
    offset = ((boxes[:, :, None, :2] - objects[:, None, :, :2]).abs() / objects[:, None, :, 2:4]).amax(-1)
    cost += 100 * (offset >= 0.5) + 10_000 * ~((offset < _CENTRE_RADIUS) & real).any(2, keepdim=True)
    cost.masked_fill_(~real, torch.inf)

    k = iou.topk(min(_CANDIDATES, iou.shape[1]), 1).values.sum(1, keepdim=True).floor().clamp(min=1)
    owner = cheapest(cost, k, _CANDIDATES)
    while True:  # an object left without a prediction takes the cheapest free one
        served = (owner[..., None] == torch.arange(cost.shape[2], device=cost.device)).any(1, keepdim=True)
        extra = cheapest(cost.masked_fill(served | (owner >= 0)[..., None], torch.inf), 1, 1)
        if not (extra >= 0).any():
            return Match.of(owner, iou, batch.labels)
        owner = torch.maximum(owner, extra)


def federated_classes(batch: Batch, count: int) -> Tensor:
    """A mask of the classes in the batch, and of others drawn by the root of their frequency up to `count`."""
    chosen = torch.zeros_like(batch.class_images, dtype=torch.bool)
    chosen[batch.labels[batch.labels >= 0]] = True
    odds = batch.class_images.sqrt() * ~chosen
    more = min(count - int(chosen.sum()), int((odds > 0).sum()))
    if more > 0:
        chosen[torch.multinomial(odds, more)] = True
    return chosen


@torch.no_grad()
def noisy_boxes(model: DiffusionDet, batch: Batch, count: int) -> tuple[Tensor, Tensor]:
    """The objects, filled up with random boxes or cut down at random to `count`, and then diffused."""
    shares = 0.5 + torch.randn(len(batch.boxes), count, 4, device=batch.boxes.device) / 6
    shares[..., 2:].clamp_(min=1e-4)
    clean, features = from_fractions(shares, batch.sizes), {"size": batch.sizes}
    order = (torch.rand_like(batch.boxes[..., 0]) + (batch.labels < 0)).argsort(1)[:, :count]
    real, objects = batch.labels.gather(1, order) >= 0, batch.boxes.gather(1, order[..., None].expand(-1, -1, 5))
    clean[:, : order.shape[1]][real] = objects[real]
    state, time = diffuse(model.to_state(clean, shares, features))
    return model.to_boxes(state, features), time


def objective(model: DiffusionDet, batch: Batch, recipe: Recipe) -> Tensor:
    """The class (with the angle's), L1 and GIoU losses (3,), summed over the stages."""
    with mixed_precision(batch.images.device):
        features = {**model.encode(batch.images, batch.sizes), "size": batch.sizes}
        stages = []
        for output in model.decode(features, *noisy_boxes(model, batch, recipe.boxes)):
            tensors = [output.logits, output.boxes]
            if output.stage.orient:
                tensors.append(output.stage.orient(output.modulated).float())
            stages.append(tensors)
    stacked, batch = stack_stages(stages, batch)
    logits, boxes = stacked[:2]
    angles = stacked[2] if len(stacked) > 2 else None
    found = match(logits, boxes, angles, batch, recipe)
    predicted, wanted = boxes[found.image, found.row], batch.boxes[found.image, found.column]
    per_logit = class_loss(logits, batch.labels, found)
    classes = (per_logit * federated_classes(batch, recipe.federated) if recipe.federated else per_logit).sum()
    if angles is not None:
        bins = F.binary_cross_entropy_with_logits(
            angles[found.image, found.row], angle_targets(wanted[:, 4]), reduction="none"
        )
        classes = classes + _ANGLE_WEIGHT / recipe.weights[0] * bins.sum()
    distance = ((_xyxy(predicted) - _xyxy(wanted)) / extents(batch.sizes)[found.image, 0]).abs().sum()
    return len(stages) * found.average(
        [classes, distance, (1 - generalised_iou(predicted, wanted)[1]).sum()], recipe.weights
    )
