"""What every family's objective shares: the forward process, matching and the focal loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..geometry.diffusion import TIMESTEPS, signal_levels
from ..geometry.overlap import may_overlap, paired_iou
from .batches import IGNORED, PADDING, Batch

_ALPHA = 0.25
_IGNORED_IOU = 0.3  # a prediction this close to an ignored object is not called background


def has_bf16(device: torch.device) -> bool:
    """Whether the device has BF16 in hardware. Emulated, it would be slower than FP32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def mixed_precision(device: torch.device) -> torch.autocast:
    """BF16 for the network where the device has it. Geometry uses no operator that this affects."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))


def diffuse(clean: Tensor, low: int = 0, high: int = TIMESTEPS) -> tuple[Tensor, Tensor]:
    """A clean state (batch, ...) at one random timestep per image, and those timesteps."""
    time = torch.randint(low, high, (len(clean),))
    signal = torch.from_numpy(signal_levels())[time].reshape(-1, *[1] * (clean.ndim - 1)).to(clean)
    return signal.sqrt() * clean + (1 - signal).sqrt() * torch.randn_like(clean), time.to(clean)


def stack_stages(stages: Sequence[Sequence[Tensor]], batch: Batch) -> tuple[list[Tensor], Batch]:
    """Stack the stages' outputs along the batch, and repeat the labels to fit.

    Each stage is still matched on its own, but all share their kernel launches.
    """
    repeated = {name: torch.cat([getattr(batch, name)] * len(stages)) for name in ("sizes", "boxes", "labels")}
    return [torch.cat(part) for part in zip(*stages, strict=True)], batch._replace(**repeated)


@torch.no_grad()
def overlaps(boxes: Tensor, objects: Tensor, labels: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """IoU (batch, n, objects), and the indices of the pairs that had to be computed."""
    near = may_overlap(boxes, objects) & (labels != PADDING)[:, None]
    image, row, column = pairs = near.nonzero(as_tuple=True)
    iou = boxes.new_zeros(near.shape)
    iou[pairs] = paired_iou(boxes[image, row], objects[image, column])
    return iou, pairs


def cheapest(cost: Tensor, k: Tensor | int, most: int) -> Tensor:
    """For each prediction, the column of the object that takes it, or -1.

    cost is (batch, n, objects), and infinite where a pair is forbidden. Each object claims its k
    (batch, 1, objects) <= `most` cheapest predictions; one claimed twice stays with the cheaper object.
    """
    prices, rows = cost.topk(min(most, cost.shape[1]), 1, largest=False)
    prices.masked_fill_(torch.arange(prices.shape[1], device=cost.device)[:, None] >= k, torch.inf)
    price, owner = torch.full_like(cost, torch.inf).scatter_(1, rows, prices).min(2)
    return torch.where(price.isfinite(), owner, -1)


class Match(NamedTuple):
    """The matched pairs as indices, and the predictions (batch, n) that have no class loss."""

    image: Tensor
    row: Tensor
    column: Tensor
    ignored: Tensor

    @classmethod
    def of(cls, owner: Tensor, iou: Tensor, labels: Tensor) -> "Match":
        image, row = (owner >= 0).nonzero(as_tuple=True)
        near_ignored = ((iou > _IGNORED_IOU) & (labels == IGNORED)[:, None]).any(2)
        return cls(image, row, owner[image, row], near_ignored & (owner < 0))

    def average(self, sums: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
        """Weighted losses, per matched prediction."""
        return torch.stack([weight * term for weight, term in zip(weights, sums, strict=True)]) / max(1, len(self.row))


def _focal(logits: Tensor, targets: Tensor) -> Tensor:
    """Focal loss with gamma = 2, for targets anywhere in [0, 1]."""
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * (logits.sigmoid() - targets) ** 2


def class_cost(logits: Tensor) -> Tensor:
    """What the focal loss would grow by if these logits' targets were 1 and not 0."""
    return _ALPHA * _focal(logits, torch.ones_like(logits)) - (1 - _ALPHA) * _focal(logits, torch.zeros_like(logits))


def class_loss(logits: Tensor, labels: Tensor, found: Match, quality: Tensor | None = None) -> Tensor:
    """The focal loss of every logit. With `quality`, that is each matched pair's target, and no alpha applies."""
    targets = torch.zeros_like(logits)
    targets[found.image, found.row, labels[found.image, found.column]] = 1.0 if quality is None else quality
    loss = _focal(logits, targets) * ~found.ignored[..., None]
    return loss * torch.where(targets > 0, _ALPHA, 1 - _ALPHA) if quality is None else loss
