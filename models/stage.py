"""The refinement stage that every family shares, and the time embedding that modulates it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .pooling import Pooling
from .spec import StageSpec

PRIOR_LOGIT = -math.log(99)
"""Class layers start at a probability of 0.01."""

_MAX_DISTANCE_BIAS = 50.0  # e^-50 is no weight at all, yet neither overflows FP16 nor leaves slow denormals


class TimeEmbedding(nn.Module):
    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.register_buffer("frequencies", 10000.0 ** -(torch.arange(half) / (half - 1)), persistent=False)
        self.expand = nn.Linear(width, 4 * width)
        self.mix = nn.Linear(4 * width, 4 * width)

    def forward(self, time: Tensor) -> Tensor:
        """Embed timesteps (batch,) as (batch, 4 * width)."""
        phases = time[:, None] * self.frequencies
        waves = torch.cat([phases.sin(), phases.cos()], -1).to(self.expand.weight.dtype)
        return self.mix(F.gelu(self.expand(waves)))


class Modulation(nn.Linear):
    """A gain and a shift, each (batch, width), from the time embedding. They start at 1 and 0."""

    def __init__(self, width: int) -> None:
        super().__init__(4 * width, 2 * width)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        scale, shift = super().forward(F.silu(input)).chunk(2, -1)
        return 1 + scale, shift


class Norm(nn.LayerNorm):
    """Layer normalisation, with the sum before it and the ReLU after it, so that one kernel can do all three."""

    def __init__(self, width: int, relu: bool = False) -> None:
        super().__init__(width)
        self.relu = relu

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        x = super().forward(input if residual is None else input + residual)
        return F.relu(x) if self.relu else x


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.widen, self.narrow = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def hidden(self, x: Tensor) -> Tensor:
        return F.relu(self.widen(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.narrow(self.hidden(x))


def _distance_bias(boxes: Tensor, reach: float) -> Tensor:
    """Return the bias (batch, 1, n, n) that the distances between boxes (batch, n, 5) add to the attention logits."""
    x, y = (boxes[:, None, :, axis, None] / (reach * math.sqrt(2)) for axis in range(2))
    across, down = x - x.mT, y - y.mT
    return -(across * across + down * down).clamp(max=_MAX_DISTANCE_BIAS)


class SelfAttention(nn.Module):
    """Attention among one image's boxes. With a `reach`, what lies far from a box does not change its result."""

    def __init__(self, width: int, heads: int, reach: float) -> None:
        super().__init__()
        self.heads, self.reach = heads, reach
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        q, k, v = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in self.qkv(features).chunk(3, -1))
        bias = _distance_bias(boxes, self.reach).to(q.dtype) if self.reach else None
        return self.out(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))


class Interaction(nn.Module):
    """Each box filters its own RoI with two matrices predicted from its features."""

    def __init__(self, width: int, dynamic: int, bins: int) -> None:
        super().__init__()
        self.kernels = nn.Linear(width, 2 * width * dynamic)
        # Every box starts with nearly the same matrices. Random ones would scramble each RoI differently.
        nn.init.normal_(self.kernels.weight, std=0.01)
        nn.init.normal_(self.kernels.bias)
        self.narrow_norm = Norm(dynamic, relu=True)
        self.wide_norm = Norm(width, relu=True)
        self.reduce = nn.Linear(bins**2 * width, width)
        nn.init.normal_(self.reduce.weight, std=0.05)
        self.norm = Norm(width, relu=True)

    def filter(self, pooling: Pooling, matrices: Tensor) -> Tensor:
        """Return the filtered RoIs (batch * n, bins^2, width)."""
        rois = pooling.rois.flatten(0, 1)
        narrow, widen = matrices.chunk(2, -1)
        x = self.narrow_norm(rois @ narrow.unflatten(-1, (rois.shape[-1], -1)))
        return self.wide_norm(x @ widen.unflatten(-1, (-1, rois.shape[-1])))

    def forward(self, features: Tensor, pooling: Pooling) -> Tensor:
        """Take and return features of the shape (batch, n, width)."""
        filtered = self.filter(pooling, self.kernels(features.flatten(0, 1)))
        return self.norm(self.reduce(filtered.flatten(1))).view_as(features)


def _tower(width: int, layers: int, last: nn.Linear) -> nn.Sequential:
    blocks = [(nn.Linear(width, width, bias=False), Norm(width, relu=True)) for _ in range(layers)]
    return nn.Sequential(*(layer for block in blocks for layer in block), last)


class Stage(nn.Module):
    """Attention, instance interaction and a feed-forward block, with towers for classes and boxes.

    A family applies `classify`, `regress` and `orient` to the modulated features, so it pays only for the
    towers whose results it uses.
    """

    def __init__(self, spec: StageSpec, bins: int, classes: int, deltas: int, angles: int, timed: bool) -> None:
        super().__init__()
        width = spec.width
        self.attention = SelfAttention(width, spec.heads, spec.reach)
        self.interaction = Interaction(width, spec.dynamic, bins)
        self.feedforward = FeedForward(width, spec.feedforward)
        self.norms = nn.ModuleList(Norm(width) for _ in range(3))
        self.modulation: nn.Module | None = Modulation(width) if timed else None
        # Attention and the feed-forward block start at zero, so that at first only the RoI shapes the features.
        for layer in (self.attention.out, self.feedforward.narrow):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
        logits, offsets = nn.Linear(width, classes), nn.Linear(width, deltas)
        nn.init.constant_(logits.bias, PRIOR_LOGIT)
        nn.init.normal_(offsets.weight, std=1e-3)
        nn.init.zeros_(offsets.bias)
        self.classify = _tower(width, spec.class_layers, logits)
        self.regress = _tower(width, spec.box_layers, offsets)
        self.orient = _tower(width, spec.class_layers, nn.Linear(width, angles)) if angles else None

    def forward(self, pooling: Pooling, features: Tensor | None, time: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the next stage's features (batch, n, width), and the same modulated by time."""
        x = pooling.rois.mean(2) if features is None else features
        x = self.norms[0](self.attention(x, pooling.boxes), x)
        x = self.norms[1](self.interaction(x, pooling), x)
        x = self.norms[2](self.feedforward(x), x)
        if self.modulation is None or time is None:
            return x, x
        gain, shift = self.modulation(time)
        return x, shift[:, None].addcmul(x, gain[:, None])
