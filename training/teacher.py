"""Distillation: a trained ReDiffDet teaches the new model its feature maps and its dense guesses.

The teacher sees each view before its pixel values are changed. So the student keeps what the teacher knows, and
learns to see the same in black-hot, in false colour and at any contrast.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import DiffdetError
from ..models.base import Features, Model
from ..models.encoder import DensePredictions
from ..models.rediffdet import ReDiffDet
from ..models.spec import REDIFFDET, ModelSpec
from .batches import Batch
from .losses import mixed_precision

_FEATURE_WEIGHT, _SCORE_WEIGHT = 6.0, 5.0
_BACKGROUND = 0.05  # the weight of a cell far from any object, against about 1 on an object
_REACH = 5  # cells of the encoder's finest level over which an object's weight spreads


class Teacher:
    """A fixed model whose outputs are targets for a student with the same pyramid levels, width and classes."""

    def __init__(self, model: Model, student: ModelSpec, device: torch.device) -> None:
        if not isinstance(model, ReDiffDet) or student.family != REDIFFDET:
            raise DiffdetError("only a ReDiffDet can teach or be taught; leave out --teacher")
        shared = {
            "classes": (model.spec.classes, student.classes),
            "strides": (model.spec.pool.strides, student.pool.strides),
            "pyramid width": (model.spec.stage.width, student.stage.width),
        }
        for name, (teachers, students) in shared.items():
            if teachers != students:
                raise DiffdetError(
                    f"the teacher has the {name} {teachers} and the new model {students}; choose a teacher that matches"
                )
        self._model = model.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    def loss(self, features: Features, dense: DensePredictions, batch: Batch) -> Tensor:
        """How far the student's `features` and `dense` guesses are from the teacher's, where the teacher applies."""
        shown = batch.taught.flatten(1).any(1).nonzero()[:, 0]
        if not len(shown):
            return dense.logits.new_zeros(())
        with torch.no_grad(), mixed_precision(batch.images.device):
            wanted, wanted_dense = self._model.encode_dense(batch.originals[shown], batch.sizes[shown])
        taught = batch.taught[shown, None].float()
        scores = wanted_dense.logits.sigmoid()

        # Copying the texture of empty ground would use up the student, so cells near objects count most.
        levels = self._model.levels
        height, width = wanted[levels[1]].shape[1:3]
        objects = scores[:, : height * width].amax(-1).view(-1, 1, height, width)
        importance = _BACKGROUND + F.max_pool2d(objects, _REACH, 1, _REACH // 2)

        masks = [F.interpolate(taught, wanted[level].shape[1:3]) for level in levels]
        errors = []
        for level, mask in zip(levels, masks, strict=True):
            weight = (mask * F.interpolate(importance, mask.shape[2:], mode="area"))[:, 0]
            errors.append(_relative_error(features[level][shown], wanted[level], weight))

        cells = torch.cat([mask.flatten(1) for mask in masks[1:]], 1)[..., None]
        divergence = _divergence(dense.logits[shown], wanted_dense.logits)
        score_error = (divergence * cells).sum() / (scores * cells).sum().clamp(min=1)
        return _FEATURE_WEIGHT * torch.stack(errors).mean() + _SCORE_WEIGHT * score_error


def _relative_error(maps: Tensor, wanted: Tensor, weight: Tensor) -> Tensor:
    """The squared error of maps (batch, h, w, channels) as a share of the variance, with cells weighted by `weight`."""
    total = weight.sum().clamp(min=1e-6)
    variance = wanted[:, ::2, ::2].float().var((0, 1, 2)).sum()
    return ((maps - wanted).square().sum(-1, dtype=torch.float32) * weight).sum() / (total * variance)


def _divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    """The Kullback-Leibler divergence of each sigmoid score from the wanted one."""
    target = wanted.sigmoid()
    cross_entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return cross_entropy - F.binary_cross_entropy_with_logits(wanted, target, reduction="none")
