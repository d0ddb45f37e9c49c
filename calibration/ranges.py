"""Counts a tensor's magnitudes in constant memory, and chooses the range that INT8 should cover."""

import numpy as np

_PERCENTILE = 99.999
_LEVELS, _BINS = 128, 1024  # for the entropy method; its time grows with the square of the bins


class Histogram:
    """Counts magnitudes by the top 16 bits of their float32, so the bins never move and each is under 1% wide."""

    def __init__(self) -> None:
        self._counts = np.zeros(1 << 15, np.int64)

    def add(self, values: np.ndarray) -> None:
        """Count an array of float32. The mask drops the sign bit."""
        bins = (values.view(np.uint32).ravel() >> 16) & 0x7FFF
        self._counts += np.bincount(bins, minlength=len(self._counts))

    def limit(self, method: str, largest: float) -> float:
        """Return the magnitude that INT8 maps to 127. `largest` is the exact maximum, which a sample may miss."""
        counts = self._counts[1:0x7F7F]  # zeros quantise exactly at any scale, and infinities at none
        if method == "max" or not counts.any():
            return largest
        edges = (np.arange(1, len(counts) + 2, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
        cumulative = np.append(0, counts.cumsum()) / counts.sum()
        if method == "percentile":
            return min(largest, float(edges[np.searchsorted(cumulative, _PERCENTILE / 100)]))
        even_bins = np.diff(np.interp(np.linspace(0, largest, _BINS + 1), edges, cumulative))
        return _entropy_limit(np.round(even_bins * counts.sum()).astype(np.int64), largest)


def _entropy_limit(counts: np.ndarray, largest: float) -> float:
    """Ask ONNX Runtime for the limit that loses the least information. `counts` are of even bins up to `largest`."""
    from onnxruntime.quantization.calibrate import HistogramCollector

    signed_counts = np.concatenate([counts[::-1], counts])
    edges = np.linspace(-largest, largest, len(signed_counts) + 1, dtype=np.float32)
    collector = HistogramCollector("entropy", True, len(signed_counts), _LEVELS, _PERCENTILE, "same")
    _, limit = collector.get_entropy_threshold((signed_counts, edges, edges[0], edges[-1]), _LEVELS)
    return float(limit)
