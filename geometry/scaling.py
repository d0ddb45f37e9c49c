"""A model's resize rule for imagery that is finer or coarser than what the model knows."""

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
        fit = min(self.long_side / max(size[:2]), self.short_side / min(size[:2]))
        return fit if self.enlarge else min(fit, self.scale)
