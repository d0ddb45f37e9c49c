"""Top-k matching, and the focal, L1 and rotated IoU losses that also serve as its costs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..geometry.overlap import may_overlap, paired_iou
from ..models.coders import log_shape
from .augment import IGNORED, PADDING
from .presets import Recipe

CLASS_WEIGHT, L1_WEIGHT, IOU_WEIGHT = 2.0, 2.0, 5.0
_ALPHA = 0.25
_IGNORED_IOU = 0.3  # a prediction this close to an ignored object is not called background


def focal(logits: Tensor, targets: Tensor, balanced: bool = True) -> Tensor:
    """Focal loss with gamma = 2, element by element, for targets anywhere in [0, 1]."""
    loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * (logits.sigmoid() - targets) ** 2
    return loss * torch.where(targets > 0, _ALPHA, 1 - _ALPHA) if balanced else loss


def l1(boxes: Tensor, objects: Tensor) -> Tensor:
    """Distance between paired boxes (n, 5), in the object's own size and with no jump at any angle."""
    offset = (boxes[:, :2] - objects[:, :2]).abs().sum(-1) / (objects[:, 2] * objects[:, 3]).sqrt()
    return offset + (log_shape(boxes) - log_shape(objects)).abs().sum(-1)


@torch.no_grad()
def overlaps(boxes: Tensor, objects: Tensor, labels: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """IoU (batch, n, objects), and the indices of the pairs that had to be computed."""
    near = may_overlap(boxes, objects) & (labels != PADDING)[:, None]
    image, row, column = pairs = near.nonzero(as_tuple=True)
    iou = boxes.new_zeros(near.shape)
    iou[pairs] = paired_iou(boxes[image, row], objects[image, column])
    return iou, pairs


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, objects: Tensor, labels: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """For each prediction (batch, n): its object's column or -1, and whether it is to be ignored.

    Each object takes its `top_k` cheapest predictions among those that overlap it. A prediction
    claimed twice stays with the cheaper object.
    """
    iou, pairs = overlaps(boxes, objects, labels)
    image, row, column = pairs
    own = logits[image, row, labels[image, column].clamp(min=0)]
    cost = torch.full_like(iou, torch.inf)
    cost[pairs] = (
        CLASS_WEIGHT * (focal(own, torch.ones_like(own)) - focal(own, torch.zeros_like(own)))
        + L1_WEIGHT * l1(boxes[image, row], objects[image, column])
        + IOU_WEIGHT * (1 - iou[pairs])
    )
    cost.masked_fill_((iou < 1e-4) | (labels < 0)[:, None], torch.inf)
    cheapest = cost.topk(min(top_k, cost.shape[1]), 1, largest=False)
    price, owner = torch.full_like(cost, torch.inf).scatter_(1, cheapest.indices, cheapest.values).min(2)
    matched = price.isfinite()
    ignored = ((iou > _IGNORED_IOU) & (labels == IGNORED)[:, None]).any(2)
    return torch.where(matched, owner, -1), ignored & ~matched


def detection_loss(logits: Tensor, boxes: Tensor, objects: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    """The weighted class, L1 and IoU losses (3,), per matched prediction.

    logits (batch, n, classes) and boxes (batch, n, 5) meet objects (batch, m, 5) with labels (batch, m).
    """
    owner, ignored = match(logits, boxes, objects, labels, recipe.top_k)
    image, row = (owner >= 0).nonzero(as_tuple=True)
    column = owner[image, row]
    predicted, wanted = boxes[image, row], objects[image, column]
    iou = paired_iou(predicted, wanted)
    targets = torch.zeros_like(logits)
    targets[image, row, labels[image, column]] = iou.detach() if recipe.iou_targets else torch.ones_like(iou)
    classes = focal(logits, targets, balanced=not recipe.iou_targets) * ~ignored[..., None]
    terms = [CLASS_WEIGHT * classes.sum(), L1_WEIGHT * l1(predicted, wanted).sum(), IOU_WEIGHT * (1 - iou).sum()]
    return torch.stack(terms) / max(1, len(row))
