"""The released "ReDiffDet baseline": one pass of refinement over random boxes, with no diffusion."""

from dataclasses import replace

import torch
from torch import Tensor

from . import coders
from .base import Features, Model
from .spec import ModelSpec, PoolSpec


class Baseline(Model):
    """All stages refine upright boxes, except the last two: one orients the boxes, and one refines the result."""

    diffusion = False

    def __init__(self, spec: ModelSpec, pretrained: bool = False) -> None:
        self.orienting_stage = spec.stages - 2
        super().__init__(spec, [4] * self.orienting_stage + [6, 5], pretrained)

    def to_boxes(self, state: Tensor, features: Features) -> Tensor:
        fractions = 0.5 + state / 6
        return coders.from_fractions(
            torch.cat([fractions[..., :2], fractions[..., 2:].clamp(min=1e-4)], -1), features["size"]
        )

    def pool_spec(self, index: int) -> PoolSpec:
        pool = self.spec.pool
        if index < self.orienting_stage:
            return pool
        return replace(pool, strides=pool.strides[:4], samples=0 if index == self.orienting_stage else pool.samples)

    def apply_deltas(self, index: int, boxes: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
        if index < self.orienting_stage:
            return coders.upright(boxes, deltas)
        if index == self.orienting_stage:
            return coders.midpoints(boxes, deltas)
        return coders.oriented(boxes, deltas, size)
