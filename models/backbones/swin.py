"""Swin-B, in the form that detectors use.

timm's differs: it shifts a map before padding it, and never shifts a single window.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from timm.layers import Mlp
from torch import Tensor, nn

_WINDOW, _SHIFT, _HEAD_WIDTH = 7, 3, 32


class _Windows(NamedTuple):
    """Padding, shifting and partition as one gather, and their inverse as another."""

    sources: Tensor  # (windows, 49): the token in each slot of each window; the number of tokens stands for padding
    slots: Tensor  # (tokens,): the slot of each token
    mask: Tensor | None  # (windows, 1, 49, 49)


def _windows(height: int, width: int, shift: int, device: torch.device) -> _Windows:
    """Return the indices that partition a map into shifted windows, and the attention mask for wrapped slots."""

    def axis(length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return each slot's position on this axis, whether the shift wrapped it round, and each position's slot."""
        count = (length + _WINDOW - 1) // _WINDOW
        full = torch.full((), count * _WINDOW, device=device)
        moved = torch.arange(count, device=device)[:, None] * _WINDOW + torch.arange(_WINDOW, device=device) + shift
        back = torch.arange(length, device=device) - shift
        return torch.where(moved < full, moved, moved - full), moved >= full, torch.where(back < 0, back + full, back)

    def grid(of_rows: Tensor, of_cols: Tensor) -> Tensor:
        """Add row and column values (windows along the axis, 7) into one value for each slot: (windows, 49)."""
        return (of_rows[:, None, :, None] + of_cols[None, :, None, :]).flatten(2).flatten(0, 1)

    rows, wrapped_rows, y = axis(height)
    cols, wrapped_cols, x = axis(width)
    inside = grid((rows < height).long(), (cols < width).long()) == 2
    sources = torch.where(inside, grid(rows * width, cols), torch.full((), height * width, device=device))
    of_y = y // _WINDOW * cols.shape[0] * _WINDOW**2 + y % _WINDOW * _WINDOW
    slots = (of_y[:, None] + x // _WINDOW * _WINDOW**2 + x % _WINDOW).flatten()
    if not shift:
        return _Windows(sources, slots, None)
    side = grid(2 * wrapped_rows.long(), wrapped_cols.long())
    return _Windows(sources, slots, torch.where(side[:, None, :, None] == side[:, None, None, :], 0.0, -100.0))


class _Attention(nn.Module):
    offsets: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.relative_position_bias_table = nn.Parameter(
            0.02 * torch.randn((2 * _WINDOW - 1) ** 2, width // _HEAD_WIDTH)
        )
        code = (torch.arange(_WINDOW)[:, None] * (2 * _WINDOW - 1) + torch.arange(_WINDOW)).flatten()
        self.register_buffer("offsets", code[:, None] - code + code[-1], persistent=False)

    def forward(self, tokens: Tensor, windows: _Windows) -> Tensor:
        """Attend within windows of tokens (batch, h * w, width). Padding is zero after the norm, and is not masked."""
        batch, _, width = tokens.shape
        heads = self.relative_position_bias_table.shape[1]
        gathered = torch.cat([tokens, tokens.new_zeros(batch, 1, width)], 1)[:, windows.sources]
        projected = self.qkv(gathered).unflatten(3, (3 * heads, _HEAD_WIDTH)).transpose(2, 3)
        q, k, v = (projected[:, :, i * heads : (i + 1) * heads] for i in range(3))  # (batch, windows, heads, 49, 32)
        scores = (q * _HEAD_WIDTH**-0.5) @ k.transpose(3, 4)
        scores = scores + self.relative_position_bias_table[self.offsets].permute(2, 0, 1)
        if windows.mask is not None:
            scores = scores + windows.mask.to(scores.dtype)
        mixed = (scores.softmax(-1) @ v).transpose(2, 3).flatten(3).flatten(1, 2)
        return self.proj(mixed.index_select(1, windows.slots))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), _Attention(width)
        self.norm2, self.mlp = nn.LayerNorm(width), Mlp(width, 4 * width)

    def forward(self, tokens: Tensor, windows: _Windows) -> Tensor:
        tokens = tokens + self.attn(self.norm1(tokens), windows)
        return tokens + self.mlp(self.norm2(tokens))


class _Merge(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.reduction = nn.LayerNorm(2 * width), nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Halve the sides of a map (batch, h, w, c). They are even, since inputs are multiples of 32 pixels."""
        return self.reduction(self.norm(self._stack_neighbours(x)))

    @staticmethod
    def _stack_neighbours(x: Tensor) -> Tensor:
        """Concatenate the channels of each 2 x 2 block of cells, column by column."""
        rows, cols = (2 * torch.arange(side // 2, device=x.device) for side in x.shape[1:3])
        return torch.cat(
            [x.index_select(1, rows + i).index_select(2, cols + j) for j in range(2) for i in range(2)], -1
        )


class _Group(nn.Module):
    def __init__(self, width: int, depth: int, first: bool) -> None:
        super().__init__()
        self.downsample = nn.Identity() if first else _Merge(width)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        """Take and return a map of the shape (batch, h, w, c)."""
        x = self.downsample(x)
        _, height, width, _ = x.shape
        tokens = x.flatten(1, 2)
        windows = [_windows(height, width, shift, x.device) for shift in (0, _SHIFT)]
        for index, block in enumerate(self.blocks):
            tokens = block(tokens, windows[index % 2])
        return tokens.unflatten(1, (height, width))


class Swin(nn.Module):
    WIDTHS = (128, 256, 512, 1024)

    def __init__(self, levels: int) -> None:
        super().__init__()
        widths = self.WIDTHS[:levels]
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, widths[0], 4, 4), "norm": nn.LayerNorm(widths[0])})
        self.layers = nn.ModuleList(_Group(w, d, w == widths[0]) for w, d in zip(widths, (2, 2, 18, 2), strict=False))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in widths)

    def load_classifier(self, weights: Mapping[str, Tensor]) -> None:
        """Load the weights of timm's classifier, which has every tensor except the norms of the output maps."""
        self.load_state_dict(
            {key: initial if key.startswith("norms.") else weights[key] for key, initial in self.state_dict().items()}
        )

    def first_layers(self) -> list[nn.Module]:
        return [self.patch_embed, self.layers[0]]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        x = self.patch_embed["norm"](self.patch_embed["proj"](pixels).permute(0, 2, 3, 1))
        maps = []
        for group, norm in zip(self.layers, self.norms, strict=True):
            x = group(x)
            maps.append(norm(x).permute(0, 3, 1, 2))
        return maps
