"""Measure the levels of an image with more than 8 bits, whatever its encoding, and ignoring its blemishes."""

from typing import NamedTuple

import numpy as np

# Targets are often under 1% of a radar scene, so the usual 2% at each end would clip them all.
_PERCENTILES = (0.01, 99.99)
_FILL = 0.001  # an extreme value that this fraction of the samples share may be a dead line, or saturation
_BAD_LINE = 0.25  # a row or column is a border, telemetry or dead if this fraction of it is abnormal
_GAP = 0.25  # a gap in the values that is this fraction of the scene's range separates a blemish from the scene
_NOISY_GAP = 2.0  # the same in a noisy scene, whose few target samples lie far apart
_TAIL = 2.0  # such a gap is sought in this percentage of the values at each end
_FENCE = 8.0  # the most interquartile ranges from the median to a level, so that a fire does not darken all the rest
_CLIPPED_FENCE = 64.0  # the same in a noisy scene whose producer has already clipped its targets
_NOISY = 0.15  # a scene is noisy if its roughness is at least this fraction of its interquartile range

# These tell radar in decibels or power from linear data.
_SPECKLE = 0.2  # the least roughness of radar, in decibels
_STRONG_SPECKLE = 0.15  # the least squared roughness of raw speckle, divided by the interquartile range
_WEAK_SPECKLE = 0.73  # filtered speckle makes samples 8 apart differ by this fraction of what those 32 apart do
_MAX_DECIBELS = 70.0  # the widest plausible range from the median to the 99th percentile
_POWER_QUARTILES = 3.5  # third quartile / first; single-look speckle has 4.8 in power and 2.2 in amplitude
_POWER_PEAK = 30.0  # peak / median, above which a scene with such quartiles is power
_SURE_POWER_PEAK = 1000.0  # peak / median, above which a noisy scene is power whatever its quartiles


class Levels(NamedTuple):
    """The stored values that become 0 and 255. Between them, grey is linear in amplitude."""

    low: float
    high: float
    encoding: str = "linear"
    scale: float = 1.0
    """The number of decibels in one stored unit."""

    def amplitude(self, values: np.ndarray) -> np.ndarray:
        """Convert stored values to amplitude. For decibels, the amplitude of `high` is 1."""
        if self.encoding == "power":
            return np.sqrt(np.maximum(values, 0))
        if self.encoding == "decibels":
            return 10 ** ((values - self.high) * (self.scale / 20))
        return values

    def stored(self, amplitude: float) -> float:
        """Convert an amplitude back to a stored value."""
        if self.encoding == "power":
            return amplitude * amplitude
        if self.encoding == "decibels":
            return float(self.high + np.log10(max(amplitude, 1e-30)) * 20 / self.scale)
        return amplitude

    def stretch(self, values: np.ndarray) -> np.ndarray:
        """Map stored values to floats from 0 to 255."""
        with np.errstate(all="ignore"):  # levels may be too near, or too far apart, for the samples' precision
            low, high = self.amplitude(np.array([self.low, self.high]))
            grey = self.amplitude(values) - float(low)
            grey *= float(255 / (high - low))
        return np.fmin(np.fmax(grey, 0, out=grey), 255, out=grey)  # unlike `clip`, these make 0 of NaN


def measure_levels(samples: np.ndarray, encoding: str | None, scale: float = 1.0, offset: float = 0.0) -> Levels:
    """Return the levels of samples (h, w, bands) with NaN for no data. Without an `encoding`, it is recognised."""
    with np.errstate(all="ignore"):  # a fill value near the largest float overflows, and then still compares correctly
        return _measure_levels(samples, encoding, scale, offset)


def _measure_levels(samples: np.ndarray, encoding: str | None, scale: float, offset: float) -> Levels:
    """Drop the blemishes, take percentiles of the rest, and limit their distance from the median.

    Here and in the functions below, `values` are the scene's sorted samples, and `body` is `values` without a lowest or
    highest value that many samples share.
    """
    border = _border_mask(samples)
    scene = np.where(border, np.nan, samples) if border.any() else samples
    values = _sorted_finite(scene)
    lines = _bad_line_mask(scene, values)
    if lines.any():
        scene = np.where(lines, np.nan, scene)
        values = _sorted_finite(scene)
    body = _without_fill(values)
    if not _varies(body):  # a drawing of a few flat tones, or a blank
        all_values = _sorted_finite(samples)
        low, high = _percentiles(all_values, 0, 100) if all_values.size else (0.0, 1.0)
        high = high if high > low else low + max(1, abs(low))
        return Levels(low, high) if np.isfinite(high) else Levels(0.0, 1.0)

    q1, q3 = _percentiles(body, 25, 75)
    noisy = _roughness(scene, body) >= _NOISY * (q3 - q1)
    encoding = encoding or _recognise_encoding(scene, body, noisy, scale, offset)
    values = _trim_at_gaps(values, body, _NOISY_GAP if noisy else _GAP, encoding, scale)
    low, high = _percentiles(values, *_PERCENTILES)
    if low == high:
        low, high = float(body[0]), float(body[-1])
    if encoding == "power":  # removing thermal noise leaves some power below zero
        low = max(low, 0.0)
        high = high if high > low else 1.0
    return _apply_fence(Levels(low, high, encoding, scale), values, body, noisy)


def _apply_fence(levels: Levels, values: np.ndarray, body: np.ndarray, noisy: bool) -> Levels:
    """Pull in the levels that lie too many interquartile ranges from the median, measured in amplitude."""
    quartiles = _percentiles(body, 25, 50, 75)
    low, q1, median, q3, high = levels.amplitude(np.array([levels.low, *quartiles, levels.high])).tolist()
    # The scene was clipped if many samples share its highest value.
    clipped = values[-1] == values[-min(len(values), max(8, len(values) // 10_000))]
    fence = (_CLIPPED_FENCE if noisy and clipped else _FENCE) * (q3 - q1)
    if not fence > 0:
        return levels
    floor = levels.low if low >= median - fence else levels.stored(median - fence)
    ceiling = levels.high if high <= median + fence else levels.stored(median + fence)
    if ceiling < levels.high and noisy:
        # On a calm sea or an even field, what lies beyond the fence is the targets. Half of their samples stay grey.
        targets = values[np.searchsorted(values, values.dtype.type(ceiling)) :]
        ceiling = min(levels.high, *_percentiles(targets, 50))
    return levels._replace(low=floor, high=ceiling) if floor < ceiling else levels


def _percentiles(values: np.ndarray, *percentiles: float) -> list[float]:
    """Return percentiles of values that are already sorted."""
    return [float(values[round(percentile / 100 * (len(values) - 1))]) for percentile in percentiles]


def _varies(values: np.ndarray) -> bool:
    return bool(values.size and values[0] < values[-1])


def _sorted_finite(samples: np.ndarray) -> np.ndarray:
    values = samples[np.isfinite(samples)]
    values.sort()
    return values


def _border_mask(samples: np.ndarray) -> np.ndarray:
    """Mark the samples that have a value which lines an edge. In decibels, a border of 0 is not even an extreme."""
    border = np.zeros(samples.shape, bool)
    for edge in (samples[0], samples[-1], samples[:, 0], samples[:, -1]):
        edge_values, counts = np.unique(edge, return_counts=True, equal_nan=False)
        if counts.max() > max(1, _BAD_LINE * edge.size):
            border |= samples == edge_values[counts.argmax()]
    return border


def _without_fill(values: np.ndarray) -> np.ndarray:
    """Return sorted values without the lowest and the highest value, if many samples share it."""
    if not values.size:
        return values
    start = int(np.searchsorted(values, values[0], "right"))
    end = int(np.searchsorted(values, values[-1], "left"))
    max_repeats = max(1, _FILL * len(values))
    if start <= max_repeats:
        start = 0
    if len(values) - end <= max_repeats:
        end = len(values)
    return values[start:end]


def _bad_line_mask(samples: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Mask (h, w, 1) the few rows and columns that lie largely outside the scene's range, as telemetry does."""
    body = _without_fill(values)
    if not _varies(body):
        return np.zeros(1, bool)
    low, high = _percentiles(body, 5, 95)
    valid = (samples >= body[0]) & (samples <= body[-1])
    outliers = valid & ((samples < low - (high - low)) | (samples > high + (high - low)))
    rows = np.count_nonzero(outliers, (1, 2)) > _BAD_LINE * np.count_nonzero(valid, (1, 2))
    columns = np.count_nonzero(outliers, (0, 2)) > _BAD_LINE * np.count_nonzero(valid, (0, 2))
    # A ship that is long against a small image also fills lines, but many of them.
    rows &= rows.sum() <= max(4, len(rows) // 100)
    columns &= columns.sum() <= max(4, len(columns) // 100)
    return (rows[:, None] | columns)[..., None]


def _trim_at_gaps(values: np.ndarray, body: np.ndarray, gap: float, encoding: str, scale: float) -> np.ndarray:
    """Return sorted values without those beyond the first wide gap at each end.

    Optics blur a real object's edge, so its values trail off into the scene's. A hot patch's or a border's do not.
    """
    low, high = _percentiles(body, _TAIL, 100 - _TAIL)
    if low == high:
        return values
    start, end = np.searchsorted(values, np.array([low, high], values.dtype))
    amplitude = Levels(low, high, encoding, scale).amplitude
    above, below = amplitude(values[end:].astype(float)), amplitude(values[: start + 1][::-1].astype(float))
    min_gap = 2 * _smallest_step(amplitude(body[:: max(1, len(body) // 4096)].astype(float)))
    gaps_above = np.flatnonzero(np.diff(above) > np.maximum(gap * (above[:-1] - below[0]), min_gap))
    gaps_below = np.flatnonzero(-np.diff(below) > np.maximum(gap * (above[0] - below[:-1]), min_gap))
    first = start - gaps_below[0] if gaps_below.size else 0
    last = end + gaps_above[0] if gaps_above.size else len(values) - 1
    return values[first : last + 1]


def _smallest_step(values: np.ndarray) -> float:
    """Return the least difference between sorted values. In coarsely quantised data, one such step is not a gap."""
    steps = np.diff(values)
    return float(steps[steps > 0].min()) if (steps > 0).any() else 0.0


def _roughness(samples: np.ndarray, body: np.ndarray, distance: int = 2) -> float:
    """Return the median difference between samples `distance` columns apart. Neighbours would share their speckle."""
    rows = samples[:: max(1, len(samples) // 64)]
    rows = np.where((rows >= body[0]) & (rows <= body[-1]), rows, np.nan).astype(np.float64)
    differences = abs(rows[:, distance:] - rows[:, :-distance])
    differences = differences[np.isfinite(differences)]
    return float(np.median(differences)) if differences.size else 0.0


def _recognise_encoding(samples: np.ndarray, body: np.ndarray, noisy: bool, scale: float, offset: float) -> str:
    """Return "decibels", "power" or "linear", from the distribution of the values and from their speckle."""
    lowest, q1, median, q3, peak = (value * scale + offset for value in _percentiles(body, 0.5, 25, 50, 75, 99.99))
    if median < 0:
        # Frost in degrees Celsius is negative too, but smooth. Speckle sets near samples decibels apart.
        near, middle, far = (_roughness(samples, body, distance) * scale for distance in (2, 8, 32))
        speckled = near * near >= _STRONG_SPECKLE * (q3 - q1) or middle >= _WEAK_SPECKLE * far
        too_wide = _percentiles(body, 99)[0] * scale + offset - median > _MAX_DECIBELS
        return "decibels" if near >= _SPECKLE and speckled and not too_wide else "linear"
    if not noisy or offset or q1 <= 0 or lowest < -median:
        return "linear"
    spread = q3 > _POWER_QUARTILES * q1
    return "power" if peak > median * (_POWER_PEAK if spread else _SURE_POWER_PEAK) else "linear"
