"""ReDiffDet: diffusion of Gaussian points, placed by a conditional encoder."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..geometry import gaussian
from .coders import refine
from .encoder import ConditionalEncoder, Dense, best_boxes
from .pooling import roi_align
from .pyramid import Pyramid
from .spec import ModelSpec
from .stage import Stage, TimeEmbedding

_FRAME_UNIT = 2.0  # standard deviations; at signal scale 2, pure noise then has the condition's size
_MAX_LENGTH = 3.0  # frame units: twice the way to the conditional box's edge


class ReDiffDet(nn.Module):
    """`encode` is the backbone graph and `step` the head graph.

    The state (batch, n, points, 2) holds each box as points in the frame of its conditional box.
    """

    def __init__(self, spec: ModelSpec, pretrained: bool = False) -> None:
        super().__init__()
        self.spec = spec
        width, classes = spec.stage.width, len(spec.classes)
        self.levels = [f"p{stride.bit_length() - 1}" for stride in spec.pool.strides]
        self.pyramid = Pyramid(spec.backbone, spec.pool.strides, width, pretrained)
        self.encoder = ConditionalEncoder(width, classes, spec.pool.strides[1:])
        self.time = TimeEmbedding(width)
        self.stages = nn.ModuleList(Stage(spec.stage, spec.pool.bins, classes, 5) for _ in range(spec.stages))

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of one box's state."""
        return (self.spec.points, 2)

    def survey(self, image: Tensor, size: Tensor) -> tuple[list[Tensor], Dense]:
        """Channels-last maps, and the encoder's guess for every cell above the finest level."""
        maps = self.pyramid(image, size)
        return [m.permute(0, 2, 3, 1) for m in maps], self.encoder(maps[1:])

    def encode(self, image: Tensor, size: Tensor) -> dict[str, Tensor]:
        """All that the steps need to know of an image."""
        maps, dense = self.survey(image, size)
        return {
            **dict(zip(self.levels, maps, strict=True)),
            "conditions": best_boxes(dense, size, self.spec.conditions),
        }

    def to_points(self, state: Tensor, conditions: Tensor) -> Tensor:
        """The state as points in the image."""
        return gaussian.colour(_limit(state / self.spec.signal_scale) * _FRAME_UNIT, conditions)

    def to_state(self, boxes: Tensor, points: Tensor, conditions: Tensor) -> Tensor:
        """The clean state of `boxes`, made by moving `points` onto them."""
        moved = gaussian.move_points(points, boxes)
        return _limit(gaussian.whiten(moved, conditions) / _FRAME_UNIT) * self.spec.signal_scale

    def decode(self, maps: Sequence[Tensor], boxes: Tensor, time: Tensor) -> Iterator[tuple[Stage, Tensor, Tensor]]:
        """The aligned decoder. Yields each stage with its modulated features and refined boxes."""
        embedding, features = self.time(time), None
        for stage in self.stages:
            assert isinstance(stage, Stage)
            boxes = boxes.detach()
            features, modulated = stage(roi_align(maps, boxes, self.spec.pool), features, embedding)
            boxes = refine(boxes, stage.regress(modulated))
            yield stage, modulated, boxes

    def step(
        self, features: Mapping[str, Tensor], state: Tensor, noise: Tensor, coefficients: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One DDIM step: boxes (batch, n, 5), scores (batch, n, classes) and the next state."""
        rows = torch.arange(state.shape[1], device=state.device) % self.spec.conditions
        conditions = features["conditions"][:, rows]
        points = self.to_points(state, conditions)
        maps = [features[level] for level in self.levels]
        *_, (stage, modulated, boxes) = self.decode(maps, gaussian.fit(points), coefficients[:1])
        scores = stage.classify(modulated).float().sigmoid()

        _, of_clean, of_state, sigma = coefficients.split(1)
        following = of_clean * self.to_state(boxes, points, conditions) + of_state * state + sigma * noise
        # A box is either carried on or renewed, so one draw serves for both.
        kept = scores.amax(-1)[..., None, None] > self.spec.renewal
        return boxes, scores, torch.where(kept, following, noise)


def _limit(points: Tensor) -> Tensor:
    """Limit each point's length. Clamping each axis would not commute with rotation."""
    length = (points * points).sum(-1, keepdim=True).sqrt()
    return points * (_MAX_LENGTH / length.clamp(min=_MAX_LENGTH))
