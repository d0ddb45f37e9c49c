"""ReDiffDet's objective: point diffusion, top-k matching, and focal, L1 and rotated IoU losses."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry.diffusion import TIMESTEPS
from ..geometry.overlap import paired_iou
from ..models.base import StageOutput
from ..models.coders import from_cells, log_shape
from ..models.rediffdet import ReDiffDet
from .batches import PADDING, Batch
from .losses import Match, cheapest, class_cost, class_loss, diffuse, mixed_precision, overlaps, stack_stages
from .presets import Recipe
from .teacher import Teacher

_PAIRED_IOU = 0.1
_POOR_IOU, _GOOD_IOU = 0.3, 0.9  # the target score rises from 0 to 1 between them, so a loose box ranks low
_LATER_STEPS = {2: [(0, 900)], 3: [(400, 900), (0, 500)]}  # the ranges of their timesteps, by the steps in all
_EXTRA_STEP = 0.4  # the share of batches with one more step
_ENCODER_TOP_K = 4  # more would fill the conditional boxes with copies of a few objects


class _RolloutStep(NamedTuple):
    following: tuple[int, int] | None  # the range of the next step's timestep; None after the last step
    trained: bool = True


def l1(boxes: Tensor, objects: Tensor) -> Tensor:
    """Distance between paired boxes (n, 5), in the object's own size and with no jump at any angle."""
    offset = (boxes[:, :2] - objects[:, :2]).abs().sum(-1) / (objects[:, 2] * objects[:, 3]).sqrt()
    return offset + (log_shape(boxes) - log_shape(objects)).abs().sum(-1)


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, batch: Batch, recipe: Recipe, top_k: int) -> tuple[Match, Match]:
    """Each object takes its `top_k` cheapest predictions among those that overlap it.

    The second match adds every other prediction that lies well on an object.
    """
    iou, pairs = overlaps(boxes, batch.boxes, batch.labels)
    image, row, column = pairs
    costs = (
        class_cost(logits[image, row, batch.labels[image, column].clamp(min=0)]),
        l1(boxes[image, row], batch.boxes[image, column]),
        1 - iou[pairs],
    )
    cost = torch.full_like(iou, torch.inf)
    cost[pairs] = torch.stack([weight * term for weight, term in zip(recipe.weights, costs, strict=True)]).sum(0)
    cost.masked_fill_((iou < 1e-4) | (batch.labels < 0)[:, None], torch.inf)
    owner = cheapest(cost, top_k, top_k)
    best, column = (iou * (batch.labels >= 0)[:, None]).max(2)
    wider = torch.where((owner < 0) & (best > _POOR_IOU), column, owner)
    return Match.of(owner, iou, batch.labels), Match.of(wider, iou, batch.labels)


def detection_loss(logits: Tensor, boxes: Tensor, batch: Batch, recipe: Recipe, encoder: bool) -> Tensor:
    """The weighted class, L1 and IoU losses (3,) of logits (batch, n, classes) and boxes (batch, n, 5)."""

    def pairs(matched: Match) -> tuple[Tensor, Tensor]:
        return boxes[matched.image, matched.row], batch.boxes[matched.image, matched.column]

    found, wider = match(logits, boxes, batch, recipe, _ENCODER_TOP_K if encoder else recipe.top_k)
    # Later steps gather many boxes on an object. Calling the surplus background would lower all their scores,
    # and NMS would then prefer the first step's looser boxes.
    scored = wider if recipe.iou_targets and not encoder else found
    quality = paired_iou(*pairs(scored)).detach() if recipe.iou_targets else None
    if quality is not None and not encoder:
        quality = ((quality - _POOR_IOU) / (_GOOD_IOU - _POOR_IOU)).clamp(0, 1)
    sums = class_loss(logits, batch.labels, scored, quality), l1(*pairs(found)), 1 - paired_iou(*pairs(found))
    return found.average([term.sum() for term in sums], recipe.weights)


@torch.no_grad()
def noisy_boxes(model: ReDiffDet, features: dict[str, Tensor], batch: Batch, count: int) -> tuple[Tensor, Tensor]:
    """The forward process: boxes (batch, count, 5) at a random timestep (batch,) per image.

    A conditional box diffuses from the object that it overlaps most, or from itself if none.
    """
    conditions = model.conditions(features, count)
    iou, _ = overlaps(conditions, batch.boxes, batch.labels.clamp(min=PADDING))
    best, column = iou.max(2, keepdim=True)
    clean = torch.where(best > _PAIRED_IOU, batch.boxes.gather(1, column.expand(-1, -1, 5)), conditions)
    draw = torch.randn(*conditions.shape[:2], *model.state_shape, device=conditions.device)
    state, time = diffuse(model.to_state(clean, draw, features))
    return model.to_boxes(model.rescaled(state, time), features), time


def rollout(model: ReDiffDet, features: dict[str, Tensor], count: int, steps: int) -> list[StageOutput]:
    """The stages of two or three steps. Each starts from the last one's result, as in sampling.

    Diffusing the objects hands the network the answer at small timesteps. It learns to trust late
    boxes, which at inference are only its own guesses, and further steps then lower the AP.
    """
    sizes = features["size"]
    time = sizes.new_full((len(sizes),), TIMESTEPS - 1)
    state = torch.randn(len(sizes), count, *model.state_shape, device=sizes.device)
    # Boxes drift towards whatever looks most like an object. One more step, which is not trained, shows the network
    # such boxes on the background, so that long sampling does not raise false alarms.
    schedule = [_RolloutStep(timesteps) for timesteps in _LATER_STEPS[steps]]
    if torch.rand(()) < _EXTRA_STEP:
        schedule.append(_RolloutStep(_LATER_STEPS[3][-1], trained=False))
    schedule.append(_RolloutStep(following=None))
    refined: list[StageOutput] = []
    for following, trained in schedule:
        seen = model.rescaled(state.detach(), time)
        with torch.set_grad_enabled(trained):
            stages = list(model.decode(features, model.to_boxes(seen, features), time))
        if trained:
            refined += stages
        if following:
            state, time = diffuse(model.to_state(stages[-1].boxes.detach(), seen, features), *following)
    return refined


def objective(model: ReDiffDet, batch: Batch, recipe: Recipe, teacher: Teacher | None = None) -> Tensor:
    """The class, L1 and IoU losses (3,), summed over the encoder and every decoder stage, and then a teacher's."""
    with mixed_precision(batch.images.device):
        features, dense = model.encode_dense(batch.images, batch.sizes)
        features["size"] = batch.sizes
        if recipe.rollout:
            refined = rollout(model, features, recipe.boxes, recipe.rollout_steps)
        else:
            refined = list(model.decode(features, *noisy_boxes(model, features, batch, recipe.boxes)))
        stages = [(stage.logits, stage.boxes) for stage in refined]
    losses = detection_loss(dense.logits, from_cells(dense.cells, dense.outputs), batch, recipe, encoder=True)
    (logits, boxes), repeated = stack_stages(stages, batch)
    losses = losses + len(stages) * detection_loss(logits, boxes, repeated, recipe, encoder=False)
    if teacher is None:
        return losses
    return torch.cat([losses, teacher.loss(features, dense, batch)[None]])
