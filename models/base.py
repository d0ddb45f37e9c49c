"""What every family shares: encode once, refine boxes through the stages, take a DDIM step."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .pooling import Pooling
from .pyramid import Pyramid
from .spec import ModelSpec, PoolSpec
from .stage import Stage, TimeEmbedding

Features = Mapping[str, Tensor]
"""The backbone graph's outputs, and "size": each image's height and width before padding."""


class StageOutput(NamedTuple):
    """One stage's result. Its towers run on `modulated`, and only where they are needed."""

    stage: Stage
    modulated: Tensor  # (batch, n, width)
    boxes: Tensor  # (batch, n, 5)

    @property
    def logits(self) -> Tensor:
        return self.stage.classify(self.modulated).float()


class Model(nn.Module):
    """The base of every family. On export, `encode` becomes the backbone graph and `step` the head graph."""

    state_shape: tuple[int, ...] = (4,)
    """The shape of one box's diffusion state."""
    diffusion = True
    """False for a model that makes one pass."""

    pooling_type: type[Pooling] = Pooling

    def __init__(self, spec: ModelSpec, deltas: list[int], pretrained: bool, angles: int = 0) -> None:
        """`deltas` is the number of box outputs of each stage, and `angles` the number of angle bins, if any."""
        super().__init__()
        self.spec = spec
        self.levels = [f"p{stride.bit_length() - 1}" for stride in spec.pool.strides]
        self.pyramid = Pyramid(spec, pretrained)
        self.time: nn.Module | None = TimeEmbedding(spec.stage.width) if self.diffusion else None
        self.stages = nn.ModuleList(
            Stage(spec.stage, spec.pool.bins, len(spec.classes), count, angles, self.diffusion) for count in deltas
        )

    def to_boxes(self, state: Tensor, features: Features) -> Tensor:
        """Return the boxes (batch, n, 5) that a state stands for."""
        raise NotImplementedError

    def rescaled(self, state: Tensor, time: Tensor) -> Tensor:
        """Return a state at timesteps (batch,) or (1,), on the scale that `to_boxes` and `to_state` read."""
        return state

    def to_state(self, boxes: Tensor, state: Tensor, features: Features) -> Tensor:
        """Return the clean state of `boxes`, which were predicted from `state`."""
        raise NotImplementedError

    def apply_deltas(self, index: int, boxes: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
        """Return the boxes (batch, n, 5) after the deltas of stage `index`.

        `size` (batch, 2) is each image's (h, w).
        """
        raise NotImplementedError

    def first_queries(self, boxes: Tensor) -> Tensor | None:
        """Return the features (batch, n, width) that enter the first stage, or None for the mean of each box's RoI."""
        return None

    def pool_spec(self, index: int) -> PoolSpec:
        return self.spec.pool

    def pooling(self, index: int, features: Features, boxes: Tensor) -> Pooling:
        spec = self.pool_spec(index)
        return self.pooling_type([features[level] for level in self.levels[: len(spec.strides)]], boxes, spec)

    def final_boxes(self, last: StageOutput) -> Tensor:
        """Return the detected boxes (batch, n, 5) from the last stage's output."""
        return last.boxes

    def channels_last(self, maps: list[Tensor]) -> dict[str, Tensor]:
        """Return the pyramid's NCHW maps as (batch, h, w, c), by the names of their levels."""
        return {level: m.permute(0, 2, 3, 1) for level, m in zip(self.levels, maps, strict=True)}

    def encode(self, image: Tensor, size: Tensor) -> dict[str, Tensor]:
        """Return the features that every step reads, from uint8 images (batch, H, W, 3) and their sizes (batch, 2)."""
        return self.channels_last(self.pyramid(image, size))

    def decode(self, features: Features, boxes: Tensor, time: Tensor) -> Iterator[StageOutput]:
        """Refine boxes (batch, n, 5) at timesteps (batch,) or (1,), stage by stage."""
        embedding = self.time(time) if self.time else None
        queries = self.first_queries(boxes)
        for index, stage in enumerate(self.stages):
            assert isinstance(stage, Stage)
            boxes = boxes.detach()
            queries, modulated = stage(self.pooling(index, features, boxes), queries, embedding)
            boxes = self.apply_deltas(index, boxes, stage.regress(modulated), features["size"])
            yield StageOutput(stage, modulated, boxes)

    def step(
        self, features: Features, state: Tensor, noise: Tensor, coefficients: Tensor, final: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take one DDIM step, and return boxes (batch, n, 5), scores (batch, n, classes) and the next state.

        `coefficients` is one row of `ddim_coefficients`. Nothing reads the state after the `final` step, so it is not
        computed.
        """
        scaled_state = self.rescaled(state, coefficients[:1])
        *_, last = self.decode(features, self.to_boxes(scaled_state, features), coefficients[:1])
        boxes, scores = self.final_boxes(last), last.logits.sigmoid()
        if final or not self.diffusion:
            return boxes, scores, noise
        _, clean_weight, state_weight, sigma = coefficients.chunk(4)
        clean = self.to_state(last.boxes, scaled_state, features)
        next_state = clean_weight * clean + state_weight * state + sigma * noise
        # A box is either carried on or renewed, so one draw serves for both.
        new_axes = (None,) * len(self.state_shape)  # to broadcast over one box's state
        kept = scores.amax(-1)[(..., *new_axes)] > self.spec.renewal
        return boxes, scores, torch.where(kept, next_state, noise)
