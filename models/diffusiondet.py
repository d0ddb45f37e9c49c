"""DiffusionDet, its mmdetection port and DiffusionDet-O: diffusion of upright boxes over the whole image."""

import math

import torch
from torch import Tensor

from . import coders
from .base import Features, Model, StageOutput
from .spec import DIFFUSIONDET_O, ModelSpec

ANGLE_BINS = 180


class DiffusionDet(Model):
    """The state (batch, n, 4) is (cx, cy, w, h) as fractions of the image's size, mapped to +-`signal_scale`.

    DiffusionDet-O diffuses and pools an oriented box as if it were upright, and classifies its angle.
    """

    def __init__(self, spec: ModelSpec, pretrained: bool = False) -> None:
        self.oriented = spec.family == DIFFUSIONDET_O
        super().__init__(spec, [4] * spec.stages, pretrained, ANGLE_BINS if self.oriented else 0)

    def to_boxes(self, state: Tensor, features: Features) -> Tensor:
        return coders.from_fractions(((state / self.spec.signal_scale).clamp(-1, 1) + 1) / 2, features["size"])

    def to_state(self, boxes: Tensor, state: Tensor, features: Features) -> Tensor:
        fractions = boxes[..., :4] / coders.extents(features["size"])
        return (2 * fractions - 1).clamp(-1, 1) * self.spec.signal_scale

    def apply_deltas(self, index: int, boxes: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
        return coders.upright(boxes, deltas)

    def final_boxes(self, last: StageOutput) -> Tensor:
        if last.stage.orient is None:
            return last.boxes
        best = last.stage.orient(last.modulated).float().argmax(-1, keepdim=True).float()
        return torch.cat([last.boxes[..., :4], (best + 0.5) * (math.pi / ANGLE_BINS) - math.pi / 2], -1)
