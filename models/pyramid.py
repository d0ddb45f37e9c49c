"""Turns 8-bit pixels into a feature pyramid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backbones import RERESNET, build_backbone, narrow
from .backbones.steerable import make_steerable
from .spec import ModelSpec


class Pyramid(nn.Module):
    """Normalisation, a backbone and a feature pyramid network."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec, pretrained: bool) -> None:
        super().__init__()
        strides, channels = tuple(s for s in spec.pool.strides if s <= 32), spec.stage.width
        self.subsampled = len(spec.pool.strides) - len(strides)  # P6 is every second cell of P5
        self.body, widths = build_backbone(spec.backbone, strides, pretrained)
        if spec.widths:
            narrow(self.body, widths, spec.widths)
            widths = list(spec.widths)
        kernel = spec.output_kernel
        self.lateral = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in widths)
        self.output = nn.ModuleList(nn.Conv2d(channels, channels, kernel, padding=kernel // 2) for _ in widths)
        if spec.backbone == RERESNET:
            make_steerable(self, with_basis=pretrained)
        self.register_buffer("mean", torch.tensor(spec.pixel_mean), persistent=False)
        self.register_buffer("std", torch.tensor(spec.pixel_std), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        return next(self.output.parameters()).dtype

    def normalise(self, image: Tensor, size: Tensor) -> Tensor:
        """Convert uint8 RGB (batch, H, W, 3) to normalised NCHW, with zeros outside each image's `size` (h, w)."""
        rows = torch.arange(image.shape[1], device=image.device).float()[:, None]
        cols = torch.arange(image.shape[2], device=image.device).float()
        in_image = (rows < size[:, 0, None, None, None]) & (cols < size[:, 1, None, None, None])
        # Planes first: ONNX Runtime is slow to broadcast along an axis of three.
        planes = (image.float().permute(0, 3, 1, 2) - self.mean[:, None, None]) / self.std[:, None, None]
        return (planes * in_image.float()).to(self.dtype)

    def project(self, conv: nn.Module, x: Tensor, coarser: Tensor | None = None) -> Tensor:
        """Apply one of the pyramid's convolutions, and add the upsampled `coarser` map if there is one."""
        return conv(x) if coarser is None else conv(x) + F.interpolate(coarser, scale_factor=2)

    def forward(self, image: Tensor, size: Tensor) -> list[Tensor]:
        """Return the NCHW maps, finest first."""
        stages = self.body(self.normalise(image, size))
        maps: list[Tensor] = []
        merged = None
        for stage, lateral, output in reversed(list(zip(stages, self.lateral, self.output, strict=True))):
            merged = self.project(lateral, stage, merged)
            maps.insert(0, self.project(output, merged))
        for _ in range(self.subsampled):
            maps.append(maps[-1][:, :, ::2, ::2].contiguous(memory_format=torch.channels_last))
        return maps
