"""A tensor's magnitudes in constant memory, and the range that INT8 should cover."""

import numpy as np

_PERCENTILE = 99.999
_LEVELS, _BINS = 128, 2048


class Histogram:
    """Counts magnitudes by the top 16 bits of their float32, so the bins never move and each is under 1% wide."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 << 15, np.int64)

    def add(self, values: np.ndarray) -> None:
        self._counts += np.bincount(values.view(np.uint32).ravel() >> 16 & 0x7FFF, minlength=len(self._counts))

    def limit(self, method: str, largest: float) -> float:
        """The magnitude that becomes 127. `largest` is exact, where the counts may be of a sample."""
        counts = self._counts[1:0x7F7F]  # zeros quantise exactly at any scale, and infinities at none
        if method == "max" or not counts.any():
            return largest
        edges = (np.arange(1, len(counts) + 2, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
        below = np.append(0, counts.cumsum()) / counts.sum()
        if method == "percentile":
            return min(largest, float(edges[np.searchsorted(below, _PERCENTILE / 100)]))
        return largest * _least_divergent(np.diff(np.interp(np.linspace(0, largest, _BINS + 1), edges, below))) / _BINS


def _least_divergent(shares: np.ndarray) -> int:
    """How many of the even bins to keep, so that 128 levels over them lose the least information."""

    def divergence(kept: int) -> float:
        clipped = np.append(shares[: kept - 1], shares[kept - 1 :].sum())
        level = np.arange(kept) * _LEVELS // kept
        used = clipped > 0
        coarse = (np.bincount(level, shares[:kept]) / np.bincount(level, used).clip(1))[level][used].clip(1e-12)
        return float((clipped[used] * np.log(clipped[used] / coarse * coarse.sum())).sum())

    return min(range(_BINS, _LEVELS - 1, -16), key=divergence)
