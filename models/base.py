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
    """`encode` is the backbone graph and `step` the head graph."""

    state_shape: tuple[int, ...] = (4,)
    """Of one box."""
    diffusion = True
    """False for a model that makes one pass."""

    pooling_type: type[Pooling] = Pooling

    def __init__(self, spec: ModelSpec, deltas: list[int], pretrained: bool, angles: int = 0) -> None:
        super().__init__()
        self.spec = spec
        self.levels = [f"p{stride.bit_length() - 1}" for stride in spec.pool.strides]
        self.pyramid = Pyramid(spec, pretrained)
        self.time: nn.Module | None = TimeEmbedding(spec.stage.width) if self.diffusion else None
        self.stages = nn.ModuleList(
            Stage(spec.stage, spec.pool.bins, len(spec.classes), count, angles, self.diffusion) for count in deltas
        )

    def to_boxes(self, state: Tensor, features: Features) -> Tensor:
        """The boxes (batch, n, 5) that a state stands for."""
        raise NotImplementedError

    def rescaled(self, state: Tensor, time: Tensor) -> Tensor:
        """A state at timesteps (batch,) or (1,), on the scale that `to_boxes` and `to_state` read."""
        return state

    def to_state(self, boxes: Tensor, state: Tensor, features: Features) -> Tensor:
        """The clean state of `boxes`, which were predicted from `state`."""
        raise NotImplementedError

    def apply_deltas(self, index: int, boxes: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
        """Stage `index`'s box coder."""
        raise NotImplementedError

    def first_queries(self, boxes: Tensor) -> Tensor | None:
        """The features (batch, n, width) that enter the first stage. With None, each box takes the mean of its RoI."""
        return None

    def pool_spec(self, index: int) -> PoolSpec:
        return self.spec.pool

    def pooling(self, index: int, features: Features, boxes: Tensor) -> Pooling:
        spec = self.pool_spec(index)
        return self.pooling_type([features[level] for level in self.levels[: len(spec.strides)]], boxes, spec)

    def final_boxes(self, last: StageOutput) -> Tensor:
        return last.boxes

    def channels_last(self, maps: list[Tensor]) -> dict[str, Tensor]:
        return {level: m.permute(0, 2, 3, 1) for level, m in zip(self.levels, maps, strict=True)}

    def encode(self, image: Tensor, size: Tensor) -> dict[str, Tensor]:
        """All that the steps need to know of an image."""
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
        """One DDIM step: boxes (batch, n, 5), scores (batch, n, classes) and the next state.

        After the `final` step nothing reads the state, so it is not worked out.
        """
        seen = self.rescaled(state, coefficients[:1])
        *_, last = self.decode(features, self.to_boxes(seen, features), coefficients[:1])
        boxes, scores = self.final_boxes(last), last.logits.sigmoid()
        if final or not self.diffusion:
            return boxes, scores, noise
        _, of_clean, of_state, sigma = coefficients.chunk(4)
        following = of_clean * self.to_state(last.boxes, seen, features) + of_state * state + sigma * noise
        # A box is either carried on or renewed, so one draw serves for both.
        kept = scores.amax(-1)[(..., *[None] * len(self.state_shape))] > self.spec.renewal
        return boxes, scores, torch.where(kept, following, noise)
