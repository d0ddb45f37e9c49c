"""A model's resize rule for imagery that is finer or coarser than the model's training images."""

from dataclasses import asdict, dataclass

from .resize import Resize


@dataclass(frozen=True)
class ScaledResize(Resize):
    """Gives an image the size that it would get if it had been resampled by `scale` first, in one interpolation."""

    scale: float = 1.0

    @classmethod
    def of(cls, rule: Resize, scale: float) -> "ScaledResize":
        # Without a filter, shrinking by more than half would skip pixels.
        return cls(**{**asdict(rule), "antialias": rule.antialias or scale < 1, "scale": scale})

    def factor(self, size: tuple[int, ...]) -> float:
        factor = self.largest_factor(size)
        return factor if self.enlarge else min(factor, self.scale)
