"""The sizes at which images enter a model."""

from dataclasses import dataclass, replace

STRIDE = 32
"""Graphs take images padded to a multiple of this."""


def padded(length: int) -> int:
    """Round a length up to a multiple of `STRIDE`."""
    return -(-length // STRIDE) * STRIDE


@dataclass(frozen=True)
class Resize:
    """A rule for scaling an image bilinearly, in proportion, to the largest size within both limits.

    The methods take and return sizes as (height, width).
    """

    long_side: int = 1024
    short_side: int = 1024
    enlarge: bool = True
    antialias: bool = False  # Pillow's filter, which widens when it shrinks; otherwise OpenCV's
    square: bool = False  # fill up to a square of `long_side` with black, which counts as image
    tile: int = 0  # the side of a scene's tiles, if the model has too few boxes for full-size tiles; otherwise 0

    @property
    def tile_side(self) -> int:
        return min(self.tile or self.long_side, self.long_side, self.short_side)

    def largest_factor(self, size: tuple[int, ...]) -> float:
        """Return the largest factor that keeps the image within both limits."""
        return min(self.long_side / max(size[:2]), self.short_side / min(size[:2]))

    def factor(self, size: tuple[int, ...]) -> float:
        """Return the factor by which the image is scaled."""
        factor = self.largest_factor(size)
        return factor if self.enlarge else min(factor, 1.0)

    def scaled(self, size: tuple[int, ...]) -> tuple[int, int]:
        """Return the image's size after scaling."""
        factor = self.factor(size)
        return max(1, int(size[0] * factor + 0.5)), max(1, int(size[1] * factor + 0.5))

    def extent(self, size: tuple[int, ...]) -> tuple[int, int]:
        """Return the size that the model treats as image: the scaled size, or the whole square if `square` is set."""
        return (self.long_side, self.long_side) if self.square else self.scaled(size)

    def canvas(self, size: tuple[int, ...]) -> tuple[int, int]:
        """Return the size of the graph's input: the extent, padded to a multiple of `STRIDE`."""
        height, width = self.extent(size)
        return padded(height), padded(width)

    def with_size(self, size: int) -> "Resize":
        """Return this rule with `size` as the long side's limit, and the short side's limit in proportion."""
        return replace(self, long_side=size, short_side=max(1, round(self.short_side * size / self.long_side)))
