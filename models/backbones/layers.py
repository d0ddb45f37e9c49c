"""Small layers that several backbones use."""

from torch import Tensor, nn


def depthwise(channels: int, kernel: int | tuple[int, int], dilation: int = 1) -> nn.Conv2d:
    """Return a depthwise convolution that keeps the size."""
    rows, cols = (kernel, kernel) if isinstance(kernel, int) else kernel
    padding = (dilation * (rows // 2), dilation * (cols // 2))
    return nn.Conv2d(channels, channels, kernel, padding=padding, dilation=dilation, groups=channels)


class ChannelNorm(nn.LayerNorm):
    """Layer normalisation over the channels of an NCHW map."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
