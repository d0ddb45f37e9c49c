"""Timing of calls that wait for their own work."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_FEWEST, _MOST = 3, 2000


@dataclass(frozen=True)
class Timing:
    """In milliseconds."""

    median: float
    p90: float
    p99: float
    runs: int

    def __str__(self) -> str:
        return f"{self.median:9.3f} {self.p90:9.3f} {self.p99:9.3f} {self.runs:6}"


HEADING = f"{'median ms':>9} {'p90':>9} {'p99':>9} {'runs':>6}"


def _durations(call: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < fewest or (len(durations) < _MOST and time.perf_counter() < deadline):
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return durations


def measure(call: Callable[[], object], seconds: float, per: int = 1) -> Timing:
    """Warm up, then repeat `call` for about `seconds`. It does `per` units of work."""
    call()  # may build, compile or capture
    _durations(call, seconds / 5, 0)
    durations = np.array(_durations(call, seconds, _FEWEST)) * 1000 / per
    median, p90, p99 = np.percentile(durations, [50, 90, 99]).tolist()
    return Timing(median, p90, p99, len(durations))
