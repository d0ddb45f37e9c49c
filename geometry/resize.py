"""The sizes at which images enter a model."""

from dataclasses import dataclass, replace

STRIDE = 32
"""Graphs take images padded to a multiple of this."""


def padded(length: int) -> int:
    return -(-length // STRIDE) * STRIDE


@dataclass(frozen=True)
class Resize:
    """Bilinear scaling, in proportion, to the largest size within both limits. Sizes are (height, width)."""

    long_side: int = 1024
    short_side: int = 1024
    enlarge: bool = True
    antialias: bool = False  # Pillow's filter, which widens when it shrinks; otherwise OpenCV's
    square: bool = False  # fill up to a square of `long_side` with black, which counts as image
    tile: int = 0  # the side of a scene's tiles, for a model whose boxes would be too few for a full-size one

    @property
    def tile_side(self) -> int:
        return min(self.tile or self.long_side, self.long_side, self.short_side)

    def factor(self, size: tuple[int, ...]) -> float:
        factor = min(self.long_side / max(size[:2]), self.short_side / min(size[:2]))
        return factor if self.enlarge else min(factor, 1.0)

    def scaled(self, size: tuple[int, ...]) -> tuple[int, int]:
        factor = self.factor(size)
        return max(1, int(size[0] * factor + 0.5)), max(1, int(size[1] * factor + 0.5))

    def extent(self, size: tuple[int, ...]) -> tuple[int, int]:
        """What the model takes for the image."""
        return (self.long_side, self.long_side) if self.square else self.scaled(size)

    def canvas(self, size: tuple[int, ...]) -> tuple[int, int]:
        """The extent with its padding."""
        height, width = self.extent(size)
        return padded(height), padded(width)

    def with_size(self, size: int) -> "Resize":
        """The same rule with `size` for the long side's limit, and the short side's in proportion."""
        return replace(self, long_side=size, short_side=max(1, round(self.short_side * size / self.long_side)))
