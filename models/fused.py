"""Swaps a prepared model's layers for fused ones that compute the same on a GPU."""

import functools

import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from ..plugins.kernels import FilteredRoiAlign
from . import kernels
from .base import Model
from .pooling import Pooling
from .pyramid import Pyramid
from .stage import FeedForward, Interaction, Norm


class KernelPooling(Pooling):
    """Pools with the CUDA kernel."""

    @functools.cached_property
    def rois(self) -> Tensor:
        return kernels.roi_align(self.maps, self.boxes, self.spec)


class _Norm(Norm):
    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return kernels.norm(input, residual, self, self.relu)


class _FeedForward(FeedForward):
    def hidden(self, x: Tensor) -> Tensor:
        rows = torch._addmm_activation(self.widen.bias, x.flatten(0, -2), self.widen.weight.T)  # includes the ReLU
        return rows.unflatten(0, x.shape[:-1])


class _Interaction(Interaction):
    """Pools and filters in one kernel, which also adds the matrices' bias."""

    kernel_parameters: Tensor

    def forward(self, features: Tensor, pooling: Pooling) -> Tensor:
        narrow, widen = F.linear(features.flatten(0, 1), self.kernels.weight).chunk(2, -1)
        filtered = kernels.filtered_roi_align(
            pooling.maps, pooling.boxes, pooling.spec, narrow, widen, self.kernel_parameters
        )
        return self.norm(self.reduce(filtered.flatten(2)))


def _conv_relu(x: Tensor, conv: nn.Conv2d, shortcut: Tensor | None = None) -> Tensor:
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    if shortcut is None:
        return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *geometry)  # type: ignore[arg-type]
    return torch.cudnn_convolution_add_relu(x, conv.weight, shortcut, 1.0, conv.bias, *geometry)  # type: ignore[arg-type]


def _is_plain(module: nn.Module) -> bool:
    """Return whether folding has left nothing in `module` but convolutions and ReLUs."""
    return all(type(m) in (nn.Conv2d, nn.ReLU, nn.Identity, nn.Sequential) for m in module.modules() if m is not module)


class _Block(nn.Module):
    """A ResNet block whose biases, sum and ReLUs are all inside its convolutions."""

    def __init__(self, block: BasicBlock | Bottleneck) -> None:
        super().__init__()
        self.convs = nn.ModuleList(m for m in block.children() if isinstance(m, nn.Conv2d))
        self.shortcut = block.downsample or nn.Identity()
        for conv in (m for m in self.shortcut.modules() if isinstance(m, nn.Conv2d)):
            self.convs[-1].get_parameter("bias").data += conv.get_parameter("bias")
            conv.bias = None

    def forward(self, x: Tensor) -> Tensor:
        *inner, last = self.convs
        y = x
        for conv in inner:
            y = _conv_relu(y, conv)  # type: ignore[arg-type]
        return _conv_relu(y, last, self.shortcut(x))  # type: ignore[arg-type]


class _Stem(nn.Module):
    """ResNet's 7 x 7 convolution of stride 2 as a 4 x 4 one over 2 x 2 blocks, which suits tensor cores."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = nn.Conv2d(16, conv.out_channels, 4)
        padded = F.pad(conv.weight, (1, 0, 1, 0, 0, 1))  # to 4 channels of 8 x 8
        blocks = padded.unflatten(3, (4, 2)).unflatten(2, (4, 2))  # (o, c, y, dy, x, dx)
        weight = blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3).contiguous(memory_format=torch.channels_last)
        self.conv.weight, self.conv.bias = nn.Parameter(weight, requires_grad=False), conv.bias

    def forward(self, blocks: Tensor) -> Tensor:
        return kernels.max_pool(_conv_relu(blocks, self.conv))


class _Pyramid(Pyramid):
    def normalise(self, image: Tensor, size: Tensor) -> Tensor:
        if isinstance(getattr(self.body, "conv1", None), _Stem):
            return kernels.stem_input(image, size, self.mean, self.std)
        return super().normalise(image, size)

    def project(self, conv: nn.Module, x: Tensor, coarser: Tensor | None = None) -> Tensor:
        assert isinstance(conv, nn.Conv2d) and conv.bias is not None
        return kernels.merge(F.conv2d(x, conv.weight, padding=conv.padding), conv.bias, coarser)


def _fuse_resnet(body: nn.Module) -> None:
    for name, module in list(body.named_modules()):
        if isinstance(module, BasicBlock | Bottleneck) and _is_plain(module):
            body.set_submodule(name, _Block(module))
    conv, norm, activation, pool = (getattr(body, name, None) for name in ("conv1", "bn1", "act1", "maxpool"))
    if type(conv) is not nn.Conv2d or (type(norm), type(activation), type(pool)) != (
        nn.Identity,
        nn.ReLU,
        nn.MaxPool2d,
    ):
        return
    if (conv.kernel_size, conv.stride, conv.padding) == ((7, 7), (2, 2), (3, 3)):
        body.conv1, body.act1, body.maxpool = _Stem(conv), nn.Identity(), nn.Identity()


def fuse(model: Model) -> Model:
    """Switch a prepared model to diffdet's CUDA kernels, in place, and return it. In FP32 only the pooling changes."""
    model.pooling_type = KernelPooling
    stage = model.spec.stage
    if model.pyramid.dtype != torch.float16 or stage.width % 8:
        return model
    _fuse_resnet(model.pyramid.body)
    swaps: dict[type, type] = {Pyramid: _Pyramid, FeedForward: _FeedForward}
    if max(stage.width, stage.dynamic) <= 256 and stage.dynamic % 8 == 0:
        swaps[Norm] = _Norm
    for module in model.modules():
        module.__class__ = swaps.get(type(module), type(module))  # the same weights, with another forward
    return model


def fuse_filters(model: Model, wanted: bool) -> bool:
    """Switch the kernel that pools and filters in one pass on or off, and return whether it is now on.

    It stays off in FP32, and for stages of a size that the kernel does not support.
    """
    stage = model.spec.stage
    if model.pyramid.dtype != torch.float16:
        return False
    if not FilteredRoiAlign.supports(model.spec.pool.bins, stage.width, stage.dynamic):
        return False
    for module in model.modules():
        if isinstance(module, Interaction):
            module.__class__ = _Interaction if wanted else Interaction
            parts = module.kernels.bias, *module.narrow_norm.parameters(), *module.wide_norm.parameters()
            module.kernel_parameters = torch.cat(parts)
    return wanted
