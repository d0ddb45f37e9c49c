"""LSKNet-T (Li et al., "Large Selective Kernel Network for Remote Sensing Object Detection")."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import ChannelNorm, depthwise


class _Selection(nn.Module):
    """Large kernel selection: mixes a small and a large receptive field at each cell, and gates the map with that."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.near, self.far = depthwise(width, 5), depthwise(width, 7, dilation=3)
        self.near_half, self.far_half = nn.Conv2d(width, width // 2, 1), nn.Conv2d(width, width // 2, 1)
        self.choose = nn.Conv2d(2, 2, 7, padding=3)
        self.widen = nn.Conv2d(width // 2, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        near = self.near(x)
        near, far = self.near_half(near), self.far_half(self.far(near))
        both = torch.cat([near, far], 1)
        weights = self.choose(torch.cat([both.mean(1, keepdim=True), both.amax(1, keepdim=True)], 1)).sigmoid()
        return x * self.widen(near * weights[:, :1] + far * weights[:, 1:])


class _Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)
        self.enter, self.select, self.leave = nn.Conv2d(width, width, 1), _Selection(width), nn.Conv2d(width, width, 1)
        self.mlp = nn.Sequential(
            nn.Conv2d(width, hidden, 1), depthwise(hidden, 3), nn.GELU(), nn.Conv2d(hidden, width, 1)
        )
        self.scale1, self.scale2 = (nn.Parameter(torch.full((width,), 1e-2)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        x = x + self.scale1[:, None, None] * (normed + self.leave(self.select(F.gelu(self.enter(normed)))))
        return x + self.scale2[:, None, None] * self.mlp(self.norm2(x))


class _Group(nn.Sequential):
    def __init__(self, in_channels: int, width: int, depth: int, ratio: int) -> None:
        super().__init__()
        kernel, stride = (7, 4) if in_channels == 3 else (3, 2)
        self.embed = nn.Conv2d(in_channels, width, kernel, stride, kernel // 2)
        self.embed_norm = nn.BatchNorm2d(width)
        self.blocks = nn.Sequential(*(_Block(width, ratio * width) for _ in range(depth)))
        self.norm = ChannelNorm(width, eps=1e-6)


class LSKNet(nn.Module):
    WIDTHS = (32, 64, 160, 256)

    def __init__(self, levels: int) -> None:
        super().__init__()
        inputs, depths, mlp_ratios = (3, *self.WIDTHS), (3, 3, 5, 2), (8, 8, 4, 4)
        self.groups = nn.ModuleList(_Group(inputs[i], self.WIDTHS[i], depths[i], mlp_ratios[i]) for i in range(levels))

    def first_layers(self) -> list[nn.Module]:
        return [self.groups[0]]

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for group in self.groups:
            x = group(x)
            maps.append(x)
        return maps
