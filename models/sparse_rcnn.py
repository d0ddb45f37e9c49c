"""mmdetection's Sparse R-CNN: one pass of refinement over learnt boxes and features, with no noise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import coders
from .base import Features, Model
from .spec import ModelSpec


class SparseRCNN(Model):
    """Row i of the state stands for proposal i. Only the state's shape is read, and never its values."""

    diffusion = False

    proposal_boxes: Tensor  # (proposals, 4): cx, cy, w and h, as fractions of the image's size
    proposal_features: Tensor  # (proposals, width)

    def __init__(self, spec: ModelSpec, pretrained: bool = False) -> None:
        super().__init__(spec, [4] * spec.stages, pretrained)
        whole_image = torch.tensor([0.5, 0.5, 1.0, 1.0])
        # Buffers, because parameters are rounded to FP16 for inference, and boxes must stay in FP32.
        self.register_buffer("proposal_boxes", whole_image.repeat(spec.boxes, 1))
        self.register_buffer("proposal_features", torch.randn(spec.boxes, spec.stage.width))

    def _rows(self, table: Tensor, like: Tensor) -> Tensor:
        """Expand a table of proposals (proposals, k) to (batch, n, k), for a tensor `like` (batch, n, ...).

        The detector always runs n = proposals. Taking n from the input keeps it a dynamic dimension of the head,
        as in every other family, so engines are profiled and cut in one way.
        """
        indices = torch.arange(like.shape[1], device=like.device) % len(table)
        return F.embedding(indices.expand(like.shape[0], -1), table)

    def to_boxes(self, state: Tensor, features: Features) -> Tensor:
        return coders.from_fractions(self._rows(self.proposal_boxes, state), features["size"])

    def first_queries(self, boxes: Tensor) -> Tensor:
        return self._rows(self.proposal_features, boxes).to(self.pyramid.dtype)

    def apply_deltas(self, index: int, boxes: Tensor, deltas: Tensor, size: Tensor) -> Tensor:
        return coders.upright(boxes, deltas, coders.MMDET_LOG_GROWTH)
