"""The one rule by which any samples become 8-bit RGB: which bands, which levels, and black for no data."""

import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from ..errors import DiffdetError
from ..geometry.tiles import Window
from . import ENCODINGS
from .measuring import Levels, measure

_SAMPLED_PIXELS = 2_100_000  # all of a full HD frame
_BLOCK = 1024
_MIN_DEAD_LINE = 64  # pixels
# A video's levels, in shares of their range: an end stays while it is this near, and then moves this far in a frame.
_NEAR, _DRIFT = 0.05, 0.005
_MEASURE_EVERY = 5  # frames
_NEW_SCENE = 0.25  # of a frame's samples, outside the levels


@dataclass(frozen=True)
class ReadOptions:
    """A caller's choices. By default the bands are the tagged or the first ones, and deep images are measured."""

    bands: tuple[int, ...] | None = None  # one or three, counted from 1
    levels: tuple[float, ...] | None = None  # the stored values that become 0 and 255
    encoding: str | None = None  # by default linear if `levels` are given, and otherwise recognised

    def __post_init__(self) -> None:
        bands, levels = self.bands or (1,), self.levels or (0, 1)
        if len(bands) not in (1, 3) or not all(isinstance(band, numbers.Integral) and band > 0 for band in bands):
            raise DiffdetError(f"bands must be one or three band numbers, counted from 1, not {self.bands}")
        numeric = len(levels) == 2 and all(isinstance(level, numbers.Real) for level in levels)
        if not numeric or not -math.inf < levels[0] < levels[1] < math.inf:
            raise DiffdetError(f"levels must be a lower and a higher number, not {self.levels}")
        if self.encoding not in (None, *ENCODINGS):
            raise DiffdetError(f"encoding must be one of {', '.join(ENCODINGS)}, not {self.encoding!r}")
        if self.encoding == "power" and levels[0] < 0:
            raise DiffdetError(f"levels of power cannot be negative, as {levels[0]} is")

    def choose(self, count: int, subject: object, usual: Sequence[int] = ()) -> list[int]:
        """Which of `count` bands to read, counted from 0."""
        if not self.bands:
            return list(usual or range(3 if count >= 3 else 1))
        if max(self.bands) > count:
            raise DiffdetError(f"{subject} has no band {max(self.bands)}; choose bands from 1 to {count}")
        return [band - 1 for band in self.bands]

    def levels_of(
        self,
        samples: Callable[[Window], np.ndarray],
        shape: tuple[int, ...],
        dtype: np.dtype,
        scale: float = 1.0,
        offset: float = 0.0,
    ) -> Levels | None:
        """None for 8-bit samples that stay as they are. `scale` and `offset` give a stored value its unit."""
        if self.levels:
            return Levels(self.levels[0], self.levels[1], self.encoding or "linear", scale)
        if dtype == np.uint8 and self.encoding in (None, "linear"):
            return None
        # A complex sample's magnitude is an amplitude, and plain 16-bit counts have too little range for power.
        linear = dtype.kind == "c" or (dtype == np.uint16 and (scale, offset) == (1, 0))
        encoding = self.encoding or ("linear" if linear else None)
        return measure(_thinned(samples, shape), encoding, scale, offset)


def _thinned(samples: Callable[[Window], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Every so many rows and columns of an image, as floats, read a block at a time."""
    step = math.ceil(math.sqrt(shape[0] * shape[1] / _SAMPLED_PIXELS))
    if step == 1:
        return as_floats(samples((slice(None), slice(None))))
    side = max(1, _BLOCK // step)  # of a thinned block
    height, width = math.ceil(shape[0] / step), math.ceil(shape[1] / step)
    thinned = None
    for top, left in itertools.product(range(0, height, side), range(0, width, side)):
        window = slice(top * step, (top + side) * step), slice(left * step, (left + side) * step)
        block = as_floats(samples(window)[::step, ::step])
        if thinned is None:
            thinned = np.empty((height, width, block.shape[2]), block.dtype)
        thinned[top : top + side, left : left + side] = block
    assert thinned is not None
    return thinned


class SteadyLevels:
    """Levels for a video's frames in turn. They follow the scene slowly, so that its brightness does not flicker."""

    def __init__(self, read_options: ReadOptions) -> None:
        self._reading = read_options
        self._held: Levels | None = None
        self._wanted: Levels | None = None
        self._frames = 0

    def _measure(self, samples: np.ndarray) -> Levels | None:
        read_options = replace(self._reading, encoding=self._held.encoding) if self._held else self._reading
        return read_options.levels_of(samples.__getitem__, samples.shape, samples.dtype)

    def follow(self, samples: np.ndarray) -> Levels | None:
        held, glance = self._held, samples[::8, ::8]
        if self._reading.levels or (samples.dtype == np.uint8 and self._reading.encoding in (None, "linear")):
            return self._measure(samples)
        if glance.min() == glance.max():  # a closed shutter says nothing about the scene
            return held or self._measure(samples)
        self._frames += 1
        if held is None or np.mean((glance < held.low) | (glance > held.high)) > _NEW_SCENE:
            self._held = self._wanted = self._measure(samples)
            return self._held
        if self._frames % _MEASURE_EVERY == 0:
            self._wanted = self._measure(samples)
        assert self._wanted
        span = held.high - held.low
        errors = np.array([self._wanted.low - held.low, self._wanted.high - held.high]) / span
        moves = np.where(abs(errors) > _NEAR, np.sign(errors) * _DRIFT * span, 0)
        self._held = held._replace(low=held.low + float(moves[0]), high=held.high + float(moves[1]))
        return self._held


class Stretched(np.ndarray):
    """An RGB array that was made from deeper samples. Like a `Scene`, it has the `levels` that were used."""

    levels: Levels | None = None

    def __array_wrap__(self, array: np.ndarray, *_: Any, **__: Any) -> Any:
        """What is computed from it is an ordinary array, or a number."""
        return np.asarray(array)[()]


def with_levels(pixels: np.ndarray, levels: Levels | None) -> np.ndarray:
    if levels is None:
        return pixels
    stretched = pixels.view(Stretched)
    stretched.levels = levels
    return stretched


def levels_record(levels: Levels | None) -> dict[str, Any]:
    """For a result file: the options that would give the same pixels again."""
    if levels is None:
        return {"levels": None, "encoding": None}
    return {"levels": [levels.low, levels.high], "encoding": levels.encoding}


def as_floats(samples: np.ndarray) -> np.ndarray:
    """A copy in which complex samples are their magnitude, and masked ones NaN."""
    real = abs(samples) if samples.dtype.kind == "c" else samples
    return np.ma.filled(real.astype(np.result_type(real.dtype, np.float32)), np.nan)


def _mend_dead_columns(values: np.ndarray, levels: Levels) -> None:
    """Give a lone column that is stuck at one value outside the levels the mean of its neighbours, in place.

    A black or white line would cut the objects that it crosses in two.
    """
    if len(values) < _MIN_DEAD_LINE:
        return
    top = values[0]
    outside = ((top < levels.low) | (top > levels.high)) & np.isfinite(top)
    suspects = np.flatnonzero((outside & (values[len(values) // 2] == top) & (values[-1] == top)).all(1))
    dead = {column for column in suspects.tolist() if (values[:, column] == top[column]).all()}
    for column in dead:
        if 0 < column < len(top) - 1 and not dead & {column - 1, column + 1}:
            values[:, column] = values[:, column - 1] / 2 + values[:, column + 1] / 2


def to_rgb(samples: np.ndarray, levels: Levels | None, inverted: bool = False) -> np.ndarray:
    """Samples (h, w, 1 or 3), which may be masked, as 8-bit RGB. If `inverted`, the lower level is white."""
    if levels:
        values = as_floats(samples)
        with np.errstate(invalid="ignore", over="ignore"):
            _mend_dead_columns(values, levels)
            _mend_dead_columns(values.swapaxes(0, 1), levels)
        grey = levels.stretch(values)
        if inverted:
            grey = 255 - grey
        grey[~np.isfinite(values)] = 0
        samples = grey.round(out=grey).astype(np.uint8)
    pixels = np.ascontiguousarray(np.ma.filled(samples, 0))
    return pixels if pixels.shape[2] == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def chosen_bands(array: np.ndarray, read_options: ReadOptions, subject: object) -> np.ndarray:
    """(h, w, 1 or 3), from a whole image (h, w) or (h, w, bands)."""
    samples = array[..., None] if array.ndim == 2 else array
    bands = read_options.choose(samples.shape[2], subject)
    return samples if bands == list(range(samples.shape[2])) else samples[..., bands]


def convert(array: np.ndarray, read_options: ReadOptions, subject: object) -> np.ndarray:
    """A whole image (h, w) or (h, w, bands) as 8-bit RGB."""
    samples = chosen_bands(array, read_options, subject)
    levels = read_options.levels_of(samples.__getitem__, samples.shape, samples.dtype)
    return with_levels(to_rgb(samples, levels), levels)
