"""The released "ReDiffDet baseline": one pass of refinement over random boxes, with no diffusion."""

from dataclasses import replace

import torch
from torch import Tensor

from . import coders
from .base import Features, Model
from .spec import ModelSpec, PoolSpec


class Baseline(Model):
    """Upright stages, one that orients the boxes and one that refines them."""

    diffusion = False

    def __init__(self, spec: ModelSpec, pretrained: bool = False) -> None:
        self.turn = spec.stages - 2  # the stage that orients
        super().__init__(spec, [4] * self.turn + [6, 5], pretrained)

    def to_boxes(self, state: Tensor, features: Features) -> Tensor:
        shares = 0.5 + state / 6
        return coders.from_shares(torch.cat([shares[..., :2], shares[..., 2:].clamp(min=1e-4)], -1), features["size"])

    def pool_spec(self, index: int) -> PoolSpec:
        pool = self.spec.pool
        if index < self.turn:
            return pool
        return replace(pool, strides=pool.strides[:4], samples=0 if index == self.turn else pool.samples)

    def apply_deltas(self, index: int, boxes: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
        if index < self.turn:
            return coders.upright(boxes, deltas)
        return coders.midpoints(boxes, deltas) if index == self.turn else coders.oriented(boxes, deltas, size)
