"""From 8-bit pixels to a feature pyramid."""

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import DiffdetError, first_line

PIXEL_MEAN = (123.675, 116.28, 103.53)
PIXEL_STD = (58.395, 57.12, 57.375)


def _timm_body(name: str, strides: tuple[int, ...], pretrained: bool) -> nn.Module:
    # A name can come from a checkpoint, and timm would follow a "hf-hub:" or "local-dir:" prefix.
    if not timm.is_model(name):
        raise DiffdetError(f"timm has no backbone called {name!r}; see timm.list_models()")
    try:
        with torch.device("meta"):
            offered = timm.create_model(name, features_only=True).feature_info.reduction()  # type: ignore[operator,union-attr]
        if not set(strides) <= set(offered):
            raise DiffdetError(f"the backbone {name} has strides {offered}; choose one with {list(strides)}")
        indices = [offered.index(stride) for stride in strides]
        return timm.create_model(name, features_only=True, out_indices=indices, pretrained=pretrained)
    except (OSError, RuntimeError) as error:
        raise DiffdetError(
            f"cannot load the backbone {name} ({first_line(error)}); choose another, or start from --init"
        ) from error


class Pyramid(nn.Module):
    """Normalisation, a backbone and a feature pyramid network."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: str, strides: tuple[int, ...], channels: int, pretrained: bool) -> None:
        super().__init__()
        self.body = _timm_body(backbone, strides, pretrained)
        widths: list[int] = self.body.feature_info.channels()  # type: ignore[operator,union-attr]
        self.lateral = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in widths)
        self.output = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in widths)
        self.register_buffer("mean", torch.tensor(PIXEL_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(PIXEL_STD), persistent=False)

    def forward(self, image: Tensor, size: Tensor) -> list[Tensor]:
        """uint8 RGB (batch, H, W, 3), of which `size` (batch, 2) = (h, w) is real, to NCHW maps."""
        rows = torch.arange(image.shape[1], device=image.device).float()[:, None, None]
        cols = torch.arange(image.shape[2], device=image.device).float()[:, None]
        real = (rows < size[:, 0, None, None, None]) & (cols < size[:, 1, None, None, None])
        pixels = torch.where(real, (image.float() - self.mean) / self.std, 0.0)
        stages = self.body(pixels.to(next(self.body.parameters()).dtype).permute(0, 3, 1, 2))
        maps: list[Tensor] = []
        merged = None
        for stage, lateral, output in reversed(list(zip(stages, self.lateral, self.output, strict=True))):
            merged = lateral(stage) if merged is None else lateral(stage) + F.interpolate(merged, scale_factor=2)
            maps.insert(0, output(merged))
        return maps
