"""ReDiffDet's conditional encoder, whose dense predictions decide where the noise is placed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .backbones import RERESNET
from .backbones.steerable import InvariantLinear, SteerableBoxes, make_steerable
from .coders import from_cells
from .spec import ModelSpec
from .stage import PRIOR_LOGIT


class DensePredictions(NamedTuple):
    """One prediction for each cell of the pyramid."""

    logits: Tensor  # (batch, cells, classes)
    outputs: Tensor  # (batch, cells, 5), for `from_cells`
    cells: Tensor  # (cells, 3): x, y, stride


def _cells(feature: Tensor, stride: int) -> Tensor:
    """Return the centre in pixels and the stride (h * w, 3) of each cell of an NCHW map."""
    rows, cols = ((torch.arange(n, device=feature.device).float() + 0.5) * stride for n in feature.shape[2:])
    y, x = torch.meshgrid(rows, cols, indexing="ij")
    return torch.stack([x, y, torch.full_like(x, stride)], -1).flatten(0, 1)


class ConditionalEncoder(nn.Module):
    """A score branch and a box branch, shared by all levels. On fields of rotations it is equivariant too."""

    def __init__(self, spec: ModelSpec, pretrained: bool) -> None:
        super().__init__()
        self.strides, steerable = spec.pool.strides[1:], spec.backbone == RERESNET
        channels = spec.encoder_width or spec.stage.width
        self.tower = nn.Sequential(
            nn.Conv2d(spec.stage.width, channels, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(),
        )
        if steerable:
            make_steerable(self.tower, with_basis=pretrained)
        self.classify = (InvariantLinear if steerable else nn.Linear)(channels, len(spec.classes))
        self.regress = SteerableBoxes(channels) if steerable else nn.Linear(channels, 5)
        nn.init.constant_(self.classify.bias, PRIOR_LOGIT)

    def forward(self, maps: Sequence[Tensor]) -> DensePredictions:
        features = torch.cat([self.tower(m).permute(0, 2, 3, 1).flatten(1, 2) for m in maps], 1)
        cells = torch.cat([_cells(m, stride) for m, stride in zip(maps, self.strides, strict=True)])
        return DensePredictions(self.classify(features).float(), self.regress(features).float(), cells)


def best_boxes(dense: DensePredictions, size: Tensor, count: int) -> Tensor:
    """Return the `count` highest-scoring boxes (batch, count, 5), best first. Cells in the padding come last."""
    corner = dense.cells[:, :2] - dense.cells[:, 2:] / 2
    in_image = (corner[:, 0] < size[:, 1:]) & (corner[:, 1] < size[:, :1])
    scores = torch.where(in_image, dense.logits.amax(-1), -1e4)
    # A small image has fewer cells than `count`. Fillers keep TopK's K fixed, and the modulo maps them to real cells.
    fillers = -2e4 - torch.arange(count, device=scores.device).float().expand(scores.shape[0], -1)
    best = torch.cat([scores, fillers], 1).topk(count).indices
    chosen = best % scores.new_full((), scores.shape[1], dtype=torch.long)
    return from_cells(dense.cells[chosen], dense.outputs.gather(1, chosen[..., None].expand(-1, -1, 5)))
