"""Finding the levels of a deep image from its scene, whatever its encoding and its blemishes."""

from typing import NamedTuple

import numpy as np

_PERCENTILES = (0.01, 99.99)  # targets are often under 1% of a radar scene, so the usual 2% would clip them all
_FILL = 0.001  # an extreme value that this share of the samples have may be a dead line, or saturation
_BAD_LINE = 0.25  # the share of a row or column that marks it as a border, telemetry or dead
_GAP = 0.25  # an empty stretch of values this wide, against the scene's range, parts a blemish from the scene
_NOISY_GAP = 2.0  # the same in a noisy scene, whose few target samples lie far apart
_TAIL = 2.0  # per cent at each end, where such a gap is looked for
_FENCE = 8.0  # interquartile ranges from the median; a fire or a few bright scatterers must not darken all the rest
_CLIPPED_FENCE = 64.0  # the same in a noisy scene whose maker has already clipped its targets
_NOISY = 0.15  # the roughness, in interquartile ranges, from which those measure noise and not the scene

_SPECKLE = 0.2  # decibels; the least roughness of radar
_STRONG_SPECKLE = 0.15  # the square of the roughness, over the interquartile range
_WEAK_SPECKLE = 0.73  # filtered, it still makes samples 8 apart differ this share as much as those 32 apart
_MAX_DECIBELS = 70.0  # from the median to the 99th percentile
_POWER_QUARTILES = 3.5  # the third over the first; single-look speckle has 4.8 in power and 2.2 in amplitude
_POWER_PEAK, _SURE_POWER_PEAK = 30.0, 1000.0  # the peak over the median, with such quartiles and without


class Levels(NamedTuple):
    """The stored values that become 0 and 255. Between them, grey is linear in amplitude."""

    low: float
    high: float
    encoding: str = "linear"
    scale: float = 1.0
    """Decibels in one stored unit."""

    def amplitude(self, values: np.ndarray) -> np.ndarray:
        if self.encoding == "power":
            return np.sqrt(np.maximum(values, 0))
        if self.encoding == "decibels":
            return 10 ** ((values - self.high) * (self.scale / 20))
        return values

    def stored(self, amplitude: float) -> float:
        if self.encoding == "power":
            return amplitude * amplitude
        if self.encoding == "decibels":
            return float(self.high + np.log10(max(amplitude, 1e-30)) * 20 / self.scale)
        return amplitude

    def stretch(self, values: np.ndarray) -> np.ndarray:
        """Stored values as floats from 0 to 255."""
        with np.errstate(all="ignore"):  # levels may be too near, or too far apart, for the samples' precision
            low, high = self.amplitude(np.array([self.low, self.high]))
            grey = self.amplitude(values) - float(low)
            grey *= float(255 / (high - low))
        return np.fmin(np.fmax(grey, 0, out=grey), 255, out=grey)  # unlike `clip`, these make 0 of NaN


def measure(samples: np.ndarray, encoding: str | None, scale: float = 1.0, offset: float = 0.0) -> Levels:
    """The levels of samples (h, w, bands), with NaN for no data. Without an `encoding`, it is recognised."""
    with np.errstate(all="ignore"):  # a fill value near the largest float overflows, and then still compares rightly
        return _measure(samples, encoding, scale, offset)


def _measure(samples: np.ndarray, encoding: str | None, scale: float, offset: float) -> Levels:
    """Throughout, `values` are the sorted samples of the scene, and `body` is those without a shared extreme."""
    border = _border(samples)
    scene = np.where(border, np.nan, samples) if border.any() else samples
    values = _sorted(scene)
    lines = _bad_lines(scene, values)
    if lines.any():
        scene = np.where(lines, np.nan, scene)
        values = _sorted(scene)
    body = _without_fill(values)
    if not _varies(body):  # a drawing of a few flat tones, or a blank
        everything = _sorted(samples)
        low, high = _at(everything, 0, 100) if everything.size else (0.0, 1.0)
        high = high if high > low else low + max(1, abs(low))
        return Levels(low, high) if np.isfinite(high) else Levels(0.0, 1.0)

    first, third = _at(body, 25, 75)
    noisy = _roughness(scene, body) >= _NOISY * (third - first)
    encoding = encoding or _recognise(scene, body, noisy, scale, offset)
    values = _connected(values, body, _NOISY_GAP if noisy else _GAP, encoding, scale)
    low, high = _at(values, *_PERCENTILES)
    if low == high:
        low, high = float(body[0]), float(body[-1])
    if encoding == "power":  # removing thermal noise leaves some power below zero
        low = max(low, 0.0)
        high = high if high > low else 1.0
    return _fenced(Levels(low, high, encoding, scale), values, body, noisy)


def _fenced(levels: Levels, values: np.ndarray, body: np.ndarray, noisy: bool) -> Levels:
    """Bring in levels that lie far from the median, in amplitude."""
    quartiles = _at(body, 25, 50, 75)
    low, first, median, third, high = levels.amplitude(np.array([levels.low, *quartiles, levels.high])).tolist()
    clipped = values[-1] == values[-min(len(values), max(8, len(values) // 10_000))]
    reach = (_CLIPPED_FENCE if noisy and clipped else _FENCE) * (third - first)
    if not reach > 0:
        return levels
    floor = levels.low if low >= median - reach else levels.stored(median - reach)
    ceiling = levels.high if high <= median + reach else levels.stored(median + reach)
    if ceiling < levels.high and noisy:
        # On a calm sea or an even field, what lies beyond the fence is the targets. Half of their samples stay grey.
        targets = values[np.searchsorted(values, values.dtype.type(ceiling)) :]
        ceiling = min(levels.high, *_at(targets, 50))
    return levels._replace(low=floor, high=ceiling) if floor < ceiling else levels


def _at(values: np.ndarray, *percentiles: float) -> list[float]:
    """Percentiles of sorted values."""
    return [float(values[round(percentile / 100 * (len(values) - 1))]) for percentile in percentiles]


def _varies(values: np.ndarray) -> bool:
    return bool(values.size and values[0] < values[-1])


def _sorted(samples: np.ndarray) -> np.ndarray:
    values = samples[np.isfinite(samples)]
    values.sort()
    return values


def _border(samples: np.ndarray) -> np.ndarray:
    """The samples whose one value lines an edge of the image. In decibels, a border of 0 is not even an extreme."""
    border = np.zeros(samples.shape, bool)
    for edge in (samples[0], samples[-1], samples[:, 0], samples[:, -1]):
        tones, counts = np.unique(edge, return_counts=True, equal_nan=False)
        if counts.max() > max(1, _BAD_LINE * edge.size):
            border |= samples == tones[counts.argmax()]
    return border


def _without_fill(values: np.ndarray) -> np.ndarray:
    """Sorted values without the lowest and the highest, where many samples share them."""
    if not values.size:
        return values
    start, end = np.searchsorted(values, values[0], "right"), np.searchsorted(values, values[-1], "left")
    many = max(1, _FILL * len(values))
    return values[start if start > many else 0 : end if len(values) - end > many else len(values)]


def _bad_lines(samples: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(h, w, 1): the few rows and columns that lie largely outside the scene's range, as telemetry does."""
    body = _without_fill(values)
    if not _varies(body):
        return np.zeros(1, bool)
    low, high = _at(body, 5, 95)
    scene = (samples >= body[0]) & (samples <= body[-1])
    far = scene & ((samples < low - (high - low)) | (samples > high + (high - low)))
    rows, columns = (
        np.count_nonzero(far, axes) > _BAD_LINE * np.count_nonzero(scene, axes) for axes in ((1, 2), (0, 2))
    )
    # A ship that is long against a small image also fills lines, but many of them.
    rows &= rows.sum() <= max(4, len(rows) // 100)
    columns &= columns.sum() <= max(4, len(columns) // 100)
    return (rows[:, None] | columns)[..., None]


def _connected(values: np.ndarray, body: np.ndarray, gap: float, encoding: str, scale: float) -> np.ndarray:
    """Sorted values, up to the first wide gap at each end.

    Optics blur a real object's edge, so its values trail off into the scene's. A hot patch's or a border's do not.
    """
    low, high = _at(body, _TAIL, 100 - _TAIL)
    if low == high:
        return values
    start, end = np.searchsorted(values, np.array([low, high], values.dtype))
    amplitude = Levels(low, high, encoding, scale).amplitude
    above, below = amplitude(values[end:].astype(float)), amplitude(values[: start + 1][::-1].astype(float))
    least = 2 * _smallest_step(amplitude(body[:: max(1, len(body) // 4096)].astype(float)))
    gaps_above = np.flatnonzero(np.diff(above) > np.maximum(gap * (above[:-1] - below[0]), least))
    gaps_below = np.flatnonzero(-np.diff(below) > np.maximum(gap * (above[0] - below[:-1]), least))
    first = start - gaps_below[0] if gaps_below.size else 0
    last = end + gaps_above[0] if gaps_above.size else len(values) - 1
    return values[first : last + 1]


def _smallest_step(values: np.ndarray) -> float:
    """Between sorted values. In coarsely quantised data, one step is no gap."""
    steps = np.diff(values)
    return float(steps[steps > 0].min()) if (steps > 0).any() else 0.0


def _roughness(samples: np.ndarray, body: np.ndarray, apart: int = 2) -> float:
    """The median difference between samples so far apart. Neighbours would share their speckle."""
    rows = samples[:: max(1, len(samples) // 64)]
    rows = np.where((rows >= body[0]) & (rows <= body[-1]), rows, np.nan).astype(np.float64)
    differences = abs(rows[:, apart:] - rows[:, :-apart])
    differences = differences[np.isfinite(differences)]
    return float(np.median(differences)) if differences.size else 0.0


def _recognise(samples: np.ndarray, body: np.ndarray, noisy: bool, scale: float, offset: float) -> str:
    lowest, first, median, third, peak = (value * scale + offset for value in _at(body, 0.5, 25, 50, 75, 99.99))
    if median < 0:
        # Frost in degrees Celsius is negative too, but smooth. Speckle sets near samples decibels apart.
        near, middle, far = (_roughness(samples, body, apart) * scale for apart in (2, 8, 32))
        speckled = near * near >= _STRONG_SPECKLE * (third - first) or middle >= _WEAK_SPECKLE * far
        too_wide = _at(body, 99)[0] * scale + offset - median > _MAX_DECIBELS
        return "decibels" if near >= _SPECKLE and speckled and not too_wide else "linear"
    if not noisy or offset or first <= 0 or lowest < -median:
        return "linear"
    spread = third > _POWER_QUARTILES * first
    return "power" if peak > median * (_POWER_PEAK if spread else _SURE_POWER_PEAK) else "linear"
