"""PKINet-T (Cai et al., "Poly Kernel Inception Network for Remote Sensing Detection")."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import ChannelNorm, depthwise


def _conv_bn_silu(in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(out_channels), act=nn.SiLU()))


class _FeedForward(nn.Module):
    def __init__(self, width: int, ratio: int, kernel: int) -> None:
        super().__init__()
        self.norm, self.widen = ChannelNorm(width), nn.Conv2d(width, ratio * width, 1)
        self.spread, self.narrow = depthwise(ratio * width, kernel), nn.Conv2d(ratio * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.spread(self.widen(self.norm(x)))
        return self.narrow(hidden * hidden.mean((2, 3), keepdim=True).sigmoid())


class _Block(nn.Module):
    def __init__(self, width: int, context_kernel: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.enter, self.merge, self.leave = (_conv_bn_silu(width, width) for _ in range(3))
        self.kernels = nn.ModuleList(depthwise(width, kernel) for kernel in (3, 5, 7, 9, 11))
        self.context = nn.Sequential(
            nn.Conv2d(width, width, 1),
            depthwise(width, (1, context_kernel)),
            depthwise(width, (context_kernel, 1)),
            nn.Conv2d(width, width, 1),
        )
        self.ffn = _FeedForward(width, 4, 3)
        self.scale1, self.scale2 = (nn.Parameter(torch.ones(width)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        y = self.enter(self.norm1(x))
        first, *wider = self.kernels
        local = first(y)
        mixed = self.merge(sum((kernel(local) for kernel in wider), local))
        gate = self.context(F.avg_pool2d(y, 7, 1, 3)).sigmoid()
        x = x + self.scale1[:, None, None] * self.leave(mixed * (1 + gate))
        return x + self.scale2[:, None, None] * self.ffn(self.norm2(x))


class _Group(nn.Module):
    def __init__(self, width: int, depth: int, ratio: int, kernel: int) -> None:
        super().__init__()
        self.down = _conv_bn_silu(width // 2, width, 3, 2)
        self.conv1, self.conv2, self.conv3 = (_conv_bn_silu(width, width) for _ in range(3))
        self.ffn = _FeedForward(width // 2, ratio, kernel)
        self.blocks = nn.ModuleList(_Block(width // 2, 11 + 2 * i) for i in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.conv1(self.down(x)).chunk(2, 1)
        first, *others = (block(b) for block in self.blocks)  # every block reads the same input; they are not chained
        return self.conv3(self.conv2(torch.cat([a + self.ffn(a), sum(others, first)], 1)))


class PKINet(nn.Module):
    WIDTHS = (32, 64, 128, 256)

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            OrderedDict(down=_conv_bn_silu(3, 16, 3, 2), conv1=_conv_bn_silu(16, 16, 3), conv2=_conv_bn_silu(16, 16, 3))
        )
        depths, ffn_ratios, kernels = (4, 14, 22, 4), (8, 8, 4, 4), (5, 7, 9, 11)
        self.groups = nn.ModuleList(_Group(self.WIDTHS[i], depths[i], ffn_ratios[i], kernels[i]) for i in range(levels))

    def first_layers(self) -> list[nn.Module]:
        return [self.stem, self.groups[0]]

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.stem(x)
        maps = []
        for group in self.groups:
            x = group(x)
            maps.append(x)
        return maps
