"""The one rule by which any samples become 8-bit RGB: which bands, which levels, and black for no data."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ..errors import DiffdetError
from ..geometry.tiles import Tiling, Window

Levels = tuple[float, float]
_PERCENTILES = (0.01, 99.99)  # targets are often under 1% of a radar scene, so the usual 2% would clip them all
_SAMPLED_PIXELS = 4_000_000
_BLOCK = 2048


@dataclass(frozen=True)
class Reading:
    """A caller's choices. By default the bands are the tagged or the first ones, and deep images are measured."""

    bands: tuple[int, ...] | None = None  # one or three, counted from 1
    levels: tuple[float, ...] | None = None  # the values that become 0 and 255

    def __post_init__(self) -> None:
        bands, levels = self.bands or (1,), self.levels or (0, 1)
        if len(bands) not in (1, 3) or not all(isinstance(band, numbers.Integral) and band > 0 for band in bands):
            raise DiffdetError(f"bands must be one or three band numbers, counted from 1, not {self.bands}")
        if len(levels) != 2 or not -math.inf < levels[0] < levels[1] < math.inf:
            raise DiffdetError(f"levels must be a lower and a higher number, not {self.levels}")

    def choose(self, count: int, subject: object, tagged: Sequence[int] = ()) -> list[int]:
        """Which of `count` bands to read, counted from 0."""
        if self.bands and max(self.bands) > count:
            raise DiffdetError(f"{subject} has no band {max(self.bands)}; choose bands from 1 to {count}")
        return [band - 1 for band in self.bands] if self.bands else list(tagged or range(3 if count >= 3 else 1))

    def levels_of(self, samples: Callable[[Window], np.ndarray], shape: tuple[int, ...], deep: bool) -> Levels | None:
        """None for 8-bit samples that stay as they are. `samples` gives floats, with NaN for no data."""
        if self.levels or not deep:
            return (self.levels[0], self.levels[1]) if self.levels else None
        step = math.ceil(math.sqrt(shape[0] * shape[1] / _SAMPLED_PIXELS))
        blocks = (samples(window)[::step, ::step] for window in Tiling.of(shape, _BLOCK, 0).windows())
        values = np.concatenate([block[np.isfinite(block)] for block in blocks]).astype(np.float64)
        if not values.size:
            return 0.0, 1.0
        low, high = np.percentile(values, _PERCENTILES)
        low, high = (low, high) if low < high else (values.min(), values.max())
        return float(low), float(high if high > low else low + max(1, abs(low)))


def as_floats(samples: np.ndarray) -> np.ndarray:
    """Complex samples become their magnitude, and masked ones NaN."""
    real = abs(samples) if samples.dtype.kind == "c" else samples
    return np.ma.filled(real.astype(np.result_type(real.dtype, np.float32)), np.nan)


def to_rgb(samples: np.ndarray, levels: Levels | None) -> np.ndarray:
    """Samples (h, w, 1 or 3), which may be masked, as 8-bit RGB."""
    if levels:
        with np.errstate(over="ignore"):
            scaled = (as_floats(samples) - levels[0]) * (255 / (levels[1] - levels[0]))
        samples = np.nan_to_num(scaled, posinf=0).clip(0, 255).round().astype(np.uint8)
    pixels = np.ascontiguousarray(np.ma.filled(samples, 0))
    return pixels if pixels.shape[2] == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def convert(array: np.ndarray, reading: Reading, subject: object) -> np.ndarray:
    """A whole image (h, w) or (h, w, bands) as 8-bit RGB."""
    samples = np.ma.atleast_3d(array) if np.ma.isMaskedArray(array) else np.atleast_3d(array)
    samples = samples[..., reading.choose(samples.shape[2], subject)]
    levels = reading.levels_of(lambda window: as_floats(samples[window]), samples.shape, samples.dtype != np.uint8)
    return to_rgb(samples, levels)
