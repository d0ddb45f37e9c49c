"""Timing of calls that wait for their own work."""

import time
from collections.abc import Callable, Iterator, Sequence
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


def _summary(durations: list[float], per: int) -> Timing:
    median, p90, p99 = np.percentile(np.array(durations) * 1000 / per, [50, 90, 99]).tolist()
    return Timing(median, p90, p99, len(durations))


def measure(call: Callable[[], object], seconds: float, per: int = 1) -> Timing:
    """Warm up, then repeat `call` for about `seconds`. It does `per` units of work."""
    call()  # may build, compile or capture
    _durations(call, seconds / 5, 0)
    return _summary(_durations(call, seconds, _FEWEST), per)


def measure_stages(stages: Callable[[], Iterator[str]], seconds: float) -> dict[str, Timing]:
    """The same for work that yields the name of each of its stages when that has finished."""
    durations: dict[str, list[float]] = {}

    def run_once() -> None:
        start = time.perf_counter()
        for name in stages():
            durations.setdefault(name, []).append(time.perf_counter() - start)
            start = time.perf_counter()

    runs = measure(run_once, seconds).runs
    return {name: _summary(own[-runs:], 1) for name, own in durations.items()}


def measure_each(calls: Sequence[Callable[[], object]], seconds: float) -> list[Timing]:
    """The same for several calls, which take turns, so that a drift in the machine's speed does not reorder them."""
    for call in calls:
        call()  # may build, compile or capture
    durations: list[list[float]] = [[] for _ in calls]
    for _ in range(_FEWEST):
        for call, own in zip(calls, durations, strict=True):
            turn = _durations(call, seconds / _FEWEST, 1)
            own += turn[1:] if len(turn) > 1 else turn  # a short call's first run meets the last one's caches
    return [_summary(own, 1) for own in durations]
