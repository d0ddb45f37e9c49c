"""ReResNet and ReFPN: a ResNet and an FPN whose layers commute with turns of 45 degrees.

Channels come in fields of 8 rotations, channel = 8 * field + rotation. A filter is a weighted sum of
a fixed basis, which checkpoints carry; only a network trained from scratch takes it from e2cnn.
"""

import functools
import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import require

ROTATIONS = 8
_BASIS_SIZES = {1: 8, 3: 64, 7: 40}  # by kernel size; the 7 x 7 is the stem's, on plain RGB


@functools.cache
def _e2cnn_basis(kernel: int, rotations_in: int) -> Tensor:
    require("training a ReResNet from scratch", "train")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from e2cnn import gspaces
        from e2cnn import nn as enn

        space = gspaces.Rot2dOnR2(ROTATIONS)
        in_type = enn.FieldType(space, [space.trivial_repr if rotations_in == 1 else space.regular_repr])
        out_type = enn.FieldType(space, [space.regular_repr])
        conv = enn.R2Conv(in_type, out_type, kernel, frequencies_cutoff=lambda radius: 3 * radius, initialize=False)
    return next(tensor for key, tensor in conv.state_dict().items() if key.endswith("sampled_basis"))


class SteerableConv(nn.Module):
    """A rotation-equivariant convolution with the shape, stride and bias of the ordinary convolution `like`."""

    basis: Tensor  # (n, 8, rotations in, k * k)

    def __init__(self, like: nn.Conv2d, with_basis: bool) -> None:
        super().__init__()
        self.filter_shape, self.stride, self.padding = like.weight.shape, like.stride, like.kernel_size[0] // 2
        kernel, rotations_in = like.kernel_size[0], 1 if like.in_channels == 3 else ROTATIONS
        fields = like.out_channels // ROTATIONS
        self.register_buffer("basis", torch.zeros(_BASIS_SIZES[kernel], ROTATIONS, rotations_in, kernel**2))
        self.weights = nn.Parameter(torch.randn(fields, like.in_channels // rotations_in, len(self.basis)))
        self.bias = None if like.bias is None else nn.Parameter(torch.zeros(fields))
        if with_basis:
            self.basis.copy_(_e2cnn_basis(kernel, rotations_in))
            he_std = math.sqrt(2 / like.weight[0].numel())
            weight, _ = self.expand()
            self.weights.data *= he_std / weight.detach().std()

    def expand(self) -> tuple[Tensor, Tensor | None]:
        """Return the filter and the bias of the ordinary convolution that computes the same."""
        weight = torch.einsum("oin,nabk->oaibk", self.weights, self.basis).reshape(self.filter_shape)
        return weight, None if self.bias is None else self.bias.repeat_interleave(ROTATIONS) / math.sqrt(ROTATIONS)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, *self.expand(), self.stride, self.padding)

    @torch.no_grad()
    def plain(self) -> nn.Conv2d:
        out_channels, in_channels, kernel, _ = self.filter_shape
        conv = nn.Conv2d(in_channels, out_channels, kernel, self.stride[0], self.padding, bias=self.bias is not None)
        conv.load_state_dict({k: t for k, t in zip(("weight", "bias"), self.expand(), strict=True) if t is not None})
        return conv


class FieldNorm(nn.BatchNorm3d):
    """Batch normalisation with one set of statistics for all rotations of a field."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.unflatten(1, (-1, ROTATIONS))).flatten(1, 2)

    def plain(self) -> nn.BatchNorm2d:
        norm = nn.BatchNorm2d(ROTATIONS * self.num_features, self.eps)
        norm.load_state_dict({k: t.repeat_interleave(ROTATIONS) if t.ndim else t for k, t in self.state_dict().items()})
        return norm.train(self.training)


class InvariantLinear(nn.Linear):
    """A linear layer on each field's mean, which no rotation changes."""

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__(channels // ROTATIONS, outputs)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.unflatten(-1, (-1, ROTATIONS)).mean(-1))


class SteerableBoxes(nn.Module):
    """Predicts the five inputs of `coders.from_cells` equivariantly.

    The offset turns with the image, the size does not, and the elongation turns twice as fast. They are a field's
    Fourier coefficients 1, 0 and 2.
    """

    waves: Tensor  # (outputs, weights, rotations)

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, channels // ROTATIONS) / math.sqrt(3 * channels))
        angles = torch.arange(ROTATIONS) * (-2 * math.pi / ROTATIONS)  # rotations count anticlockwise
        waves = torch.zeros(5, 5, ROTATIONS)
        waves[2, 2] = 1
        for row, frequency in ((0, 1), (3, 2)):
            cos, sin = (frequency * angles).cos(), (frequency * angles).sin()
            waves[row : row + 2, row : row + 2] = torch.stack([cos, -sin, sin, cos]).view(2, 2, -1)
        self.register_buffer("waves", waves, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        matrix = (self.waves[:, :, None] * self.weight[..., None]).sum(1).flatten(1)
        return F.linear(x, matrix.to(self.weight.dtype))


def make_steerable(network: nn.Module, with_basis: bool) -> None:
    """Replace every convolution and batch norm by its equivariant form, in place."""
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Conv2d):
            network.set_submodule(name, SteerableConv(module, with_basis))
        elif isinstance(module, nn.BatchNorm2d):
            norm = FieldNorm(module.num_features // ROTATIONS)
            norm.weight.data.copy_(module.weight.detach()[::ROTATIONS])  # a residual branch starts at zero
            network.set_submodule(name, norm)


def make_plain(network: nn.Module) -> None:
    """Expand every steerable layer into the ordinary one that computes the same, in place."""
    for name, module in list(network.named_modules()):
        if isinstance(module, SteerableConv | FieldNorm):
            network.set_submodule(name, module.plain())
