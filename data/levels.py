"""Convert samples of any type to 8-bit RGB: choose the bands, stretch between two levels, and make no-data black."""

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
from .measuring import Levels, measure_levels

_SAMPLED_PIXELS = 2_100_000  # all of a full HD frame
_BLOCK_SIDE = 1024  # pixels that are read at a time along each axis
_MIN_DEAD_LINE = 64  # pixels; a shorter column may be constant by chance

# These control how a video's levels follow its frames.
_TOLERANCE = 0.05  # a level stays while it is within this fraction of the range from the measured one
_DRIFT = 0.005  # otherwise it moves by this fraction of the range in each frame
_MEASURE_EVERY = 5  # frames
_SCENE_CHANGE = 0.25  # the levels start afresh when this fraction of a frame's samples lies outside them


@dataclass(frozen=True)
class ReadOptions:
    """A caller's choices for converting an image to 8-bit RGB.

    By default the bands are those tagged as RGB or the first ones, and levels are measured if samples are not 8-bit.
    """

    bands: Sequence[int] | None = None  # one or three, counted from 1
    levels: Sequence[float] | None = None  # the stored values that become 0 and 255
    encoding: str | None = None  # by default linear if `levels` are given, and otherwise recognised

    def __post_init__(self) -> None:
        for name in ("bands", "levels"):  # store tuples, so that options given as lists or arrays compare and hash
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(np.ravel(getattr(self, name)).tolist()))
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

    def band_indices(self, count: int, subject: object, default: Sequence[int] = ()) -> list[int]:
        """Return the indices, from 0, of the bands to read out of `count`. `subject` names the image in an error."""
        if not self.bands:
            return list(default or range(3 if count >= 3 else 1))
        if max(self.bands) > count:
            raise DiffdetError(f"{subject} has no band {max(self.bands)}; choose bands from 1 to {count}")
        return [band - 1 for band in self.bands]

    def keeps_samples(self, dtype: np.dtype) -> bool:
        """Return whether samples of this type stay as they are, instead of being stretched between levels."""
        return not self.levels and dtype == np.uint8 and self.encoding in (None, "linear")

    def levels_of(
        self,
        read_window: Callable[[Window], np.ndarray],
        shape: tuple[int, ...],
        dtype: np.dtype,
        scale: float = 1.0,
        offset: float = 0.0,
    ) -> Levels | None:
        """Return the given or measured levels of an image, or None for 8-bit samples that stay as they are.

        `read_window` returns the samples (h, w, bands) of a window. A stored value times `scale` plus `offset` is the
        physical value.
        """
        if self.levels:
            return Levels(self.levels[0], self.levels[1], self.encoding or "linear", scale)
        if self.keeps_samples(dtype):
            return None
        # A complex sample's magnitude is an amplitude, and plain 16-bit counts have too little range for power.
        linear = dtype.kind == "c" or (dtype == np.uint16 and (scale, offset) == (1, 0))
        encoding = self.encoding or ("linear" if linear else None)
        return measure_levels(_subsample(read_window, shape), encoding, scale, offset)


def _subsample(read_window: Callable[[Window], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return every n-th row and column as floats, about `_SAMPLED_PIXELS` in all, reading a block at a time."""
    step = math.ceil(math.sqrt(shape[0] * shape[1] / _SAMPLED_PIXELS))
    if step == 1:
        return as_floats(read_window((slice(None), slice(None))))
    side = max(1, _BLOCK_SIDE // step)  # of a block once it is subsampled
    height, width = math.ceil(shape[0] / step), math.ceil(shape[1] / step)
    result = None
    for top, left in itertools.product(range(0, height, side), range(0, width, side)):
        window = slice(top * step, (top + side) * step), slice(left * step, (left + side) * step)
        block = as_floats(read_window(window)[::step, ::step])
        if result is None:
            result = np.empty((height, width, block.shape[2]), block.dtype)
        result[top : top + side, left : left + side] = block
    assert result is not None
    return result


class SteadyLevels:
    """Chooses levels for a video's frames. They follow the scene slowly, so that its brightness does not flicker."""

    def __init__(self, read_options: ReadOptions) -> None:
        self._read_options = read_options
        self._current: Levels | None = None
        self._measured: Levels | None = None
        self._frames = 0

    def _measure(self, samples: np.ndarray) -> Levels | None:
        read_options = self._read_options
        if self._current:  # the encoding is recognised only once
            read_options = replace(read_options, encoding=self._current.encoding)
        return read_options.levels_of(samples.__getitem__, samples.shape, samples.dtype)

    def update(self, samples: np.ndarray) -> Levels | None:
        """Return the levels for the next frame's samples (h, w, bands), or None if 8-bit samples stay as they are."""
        current = self._current
        subsample = samples[::8, ::8]
        if self._read_options.levels or self._read_options.keeps_samples(samples.dtype):
            return self._measure(samples)
        if subsample.min() == subsample.max():  # a closed shutter says nothing about the scene
            return current or self._measure(samples)
        self._frames += 1
        if current is None or np.mean((subsample < current.low) | (subsample > current.high)) > _SCENE_CHANGE:
            self._current = self._measured = self._measure(samples)
            return self._current
        if self._frames % _MEASURE_EVERY == 0:
            self._measured = self._measure(samples)
        assert self._measured
        span = current.high - current.low
        errors = np.array([self._measured.low - current.low, self._measured.high - current.high]) / span
        moves = np.where(abs(errors) > _TOLERANCE, np.sign(errors) * _DRIFT * span, 0)
        self._current = current._replace(low=current.low + float(moves[0]), high=current.high + float(moves[1]))
        return self._current


class StretchedArray(np.ndarray):
    """An 8-bit RGB array that was stretched from other samples. Like a `Scene`, it has the `levels` that were used."""

    levels: Levels | None = None

    def __array_wrap__(self, array: np.ndarray, *_: object, **__: object) -> Any:
        """Make the result of any computation an ordinary array or a number, which has no levels."""
        return np.asarray(array)[()]


def with_levels(pixels: np.ndarray, levels: Levels | None) -> np.ndarray:
    """Return the pixels with a `levels` attribute, or unchanged if there are no levels."""
    if levels is None:
        return pixels
    stretched = pixels.view(StretchedArray)
    stretched.levels = levels
    return stretched


def levels_record(levels: Levels | None) -> dict[str, object]:
    """Return the `levels` and `encoding` for a result file. As options, they give the same pixels again."""
    if levels is None:
        return {"levels": None, "encoding": None}
    return {"levels": [levels.low, levels.high], "encoding": levels.encoding}


def as_floats(samples: np.ndarray) -> np.ndarray:
    """Return a floating-point copy, in which complex samples become their magnitude and masked ones NaN."""
    real = abs(samples) if samples.dtype.kind == "c" else samples
    return np.ma.filled(real.astype(np.result_type(real.dtype, np.float32)), np.nan)


def _fill_dead_columns(values: np.ndarray, levels: Levels) -> None:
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
    """Convert samples (h, w, 1 or 3), which may be masked, to 8-bit RGB. If `inverted`, the lower level is white."""
    if levels:
        values = as_floats(samples)
        with np.errstate(invalid="ignore", over="ignore"):
            _fill_dead_columns(values, levels)
            _fill_dead_columns(values.swapaxes(0, 1), levels)
        grey = levels.stretch(values)
        if inverted:
            grey = 255 - grey
        grey[~np.isfinite(values)] = 0
        samples = grey.round(out=grey).astype(np.uint8)
    pixels = np.ascontiguousarray(np.ma.filled(samples, 0))
    return pixels if pixels.shape[2] == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def chosen_bands(array: np.ndarray, read_options: ReadOptions, subject: object) -> np.ndarray:
    """Return the chosen bands (h, w, 1 or 3) of a whole image (h, w) or (h, w, bands)."""
    samples = array[..., None] if array.ndim == 2 else array
    bands = read_options.band_indices(samples.shape[2], subject)
    return samples if bands == list(range(samples.shape[2])) else samples[..., bands]


def convert(array: np.ndarray, read_options: ReadOptions, subject: object) -> np.ndarray:
    """Convert a whole image (h, w) or (h, w, bands) to 8-bit RGB. `subject` names the image in an error."""
    samples = chosen_bands(array, read_options, subject)
    levels = read_options.levels_of(samples.__getitem__, samples.shape, samples.dtype)
    return with_levels(to_rgb(samples, levels), levels)
