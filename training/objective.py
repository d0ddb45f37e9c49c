"""ReDiffDet's training objective: diffuse the objects, and learn to bring them back."""

import torch
from torch import Tensor

from ..geometry import gaussian
from ..geometry.diffusion import TIMESTEPS, signal_levels
from ..models.coders import from_cells
from ..models.encoder import best_boxes
from ..models.rediffdet import ReDiffDet
from .augment import PADDING, Batch
from .losses import detection_loss, overlaps
from .presets import Recipe

_PAIRED_IOU = 0.1


@torch.no_grad()
def noisy_boxes(model: ReDiffDet, conditions: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The forward process: boxes (batch, n, 5) at a random timestep (batch,) per image.

    A conditional box diffuses from the object that it overlaps most, or from itself if none.
    """
    iou, _ = overlaps(conditions, batch.boxes, batch.labels.clamp(min=PADDING))
    best, column = iou.max(2, keepdim=True)
    clean = torch.where(best > _PAIRED_IOU, batch.boxes.gather(1, column.expand(-1, -1, 5)), conditions)
    draw, noise = torch.randn(2, *conditions.shape[:2], *model.state_shape, device=conditions.device)
    time = torch.randint(TIMESTEPS, (len(conditions),))
    signal = torch.from_numpy(signal_levels())[time, None, None, None].to(draw)
    state = signal.sqrt() * model.to_state(clean, draw, conditions) + (1 - signal).sqrt() * noise
    return gaussian.fit(model.to_points(state, conditions)), time.to(draw)


def objective(model: ReDiffDet, batch: Batch, recipe: Recipe) -> Tensor:
    """The class, L1 and IoU losses (3,), summed over the encoder and every decoder stage."""
    images = batch.images
    size = torch.full((len(images), 2), float(images.shape[1]), device=images.device)
    mixed = images.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    with torch.autocast(images.device.type, torch.bfloat16, enabled=mixed):
        maps, dense = model.survey(images, size)
        start, time = noisy_boxes(model, best_boxes(dense, size, recipe.boxes).detach(), batch)
        stages = [(stage.classify(m).float(), boxes) for stage, m, boxes in model.decode(maps, start, time)]
    guesses = from_cells(dense.cells, dense.outputs)
    encoder = detection_loss(dense.logits, guesses, batch.boxes, batch.labels, recipe)
    # Stacked along the batch, the stages are still matched apart but share their kernel launches.
    logits, boxes = (torch.cat(part) for part in zip(*stages, strict=True))
    count = len(stages)
    decoder = detection_loss(logits, boxes, batch.boxes.repeat(count, 1, 1), batch.labels.repeat(count, 1), recipe)
    return encoder + count * decoder
