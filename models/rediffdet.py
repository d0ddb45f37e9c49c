"""ReDiffDet as its paper describes it: diffusion of Gaussian points, placed by a conditional encoder."""

import torch
from torch import Tensor

from ..geometry import gaussian
from ..geometry.diffusion import signal_level
from . import coders
from .base import Features, Model
from .encoder import ConditionalEncoder, DensePredictions, best_boxes
from .spec import ModelSpec

_FRAME_UNIT = 2.0  # standard deviations; at signal scale 2, pure noise then has the condition's size
_MAX_LENGTH = 3.0  # frame units: twice the distance to the conditional box's edge


class ReDiffDet(Model):
    """The state (batch, n, points, 2) holds each box as points in the frame of its conditional box."""

    def __init__(self, spec: ModelSpec, pretrained: bool = False) -> None:
        super().__init__(spec, [5] * spec.stages, pretrained)
        self.state_shape = (spec.points, 2)
        self.encoder = ConditionalEncoder(spec, pretrained)

    def encode_dense(self, image: Tensor, size: Tensor) -> tuple[dict[str, Tensor], DensePredictions]:
        """Return the features, and the encoder's prediction for every cell above the finest level."""
        maps = self.pyramid(image, size)
        dense = self.encoder(maps[1:])
        return {**self.channels_last(maps), "conditions": best_boxes(dense, size, self.spec.conditions)}, dense

    def encode(self, image: Tensor, size: Tensor) -> dict[str, Tensor]:
        return self.encode_dense(image, size)[0]

    def conditions(self, features: Features, count: int) -> Tensor:
        """Return the conditional box (batch, count, 5) of each row of the state."""
        best = features["conditions"]
        return best.index_select(1, torch.arange(count, device=best.device) % best.shape[1])

    def _points(self, state: Tensor, conditions: Tensor) -> Tensor:
        """Return the state's points (batch, n, points, 2) in pixels."""
        return gaussian.colour(_limit(state / self.spec.signal_scale) * _FRAME_UNIT, conditions)

    def rescaled(self, state: Tensor, time: Tensor) -> Tensor:
        """Scale the points to the spread of a clean state, at every timestep.

        Pure noise then has the size of its conditional box, whatever the signal scale.
        """
        spread = self.spec.signal_scale / _FRAME_UNIT
        if spread == 1:
            return state
        signal = signal_level(time)[:, None, None, None]
        return state * (spread / (1 + signal * (spread**2 - 1)).sqrt())

    def to_boxes(self, state: Tensor, features: Features) -> Tensor:
        return gaussian.fit(self._points(state, self.conditions(features, state.shape[1])))

    def to_state(self, boxes: Tensor, state: Tensor, features: Features) -> Tensor:
        conditions = self.conditions(features, state.shape[1])
        moved = gaussian.move_points(self._points(state, conditions), boxes)
        return _limit(gaussian.whiten(moved, conditions) / _FRAME_UNIT) * self.spec.signal_scale

    def apply_deltas(self, index: int, boxes: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
        return coders.refine(boxes, deltas)


def _limit(points: Tensor) -> Tensor:
    """Limit each point's length. Clamping each axis would not commute with rotation."""
    length = (points * points).sum(-1, keepdim=True).sqrt()
    return points * (_MAX_LENGTH / length.clamp(min=_MAX_LENGTH))
