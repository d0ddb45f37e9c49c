"""Timing of calls that wait for their own work."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

_FEWEST, _MOST = 3, 2000
_TURN_SECONDS = 0.01  # a shorter call repeats within its turn
_STABLE_ROUNDS = 20  # fewer say little about p90
STABLE_WITHIN = 0.015
"""A median is stable once its 95% confidence interval reaches no further than this share to either side."""


@dataclass(frozen=True)
class Timing:
    """In milliseconds."""

    median: float
    p90: float
    p99: float
    runs: int
    p10: float | None = None
    stable: bool | None = None  # whether the median had settled; only `measure_in_turns` tests that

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
    p10, median, p90, p99 = np.percentile(np.array(durations) * 1000 / per, [10, 50, 90, 99]).tolist()
    return Timing(median, p90, p99, len(durations), p10)


def measure(call: Callable[[], object], seconds: float, per: int = 1) -> Timing:
    """Warm up, then repeat `call` for about `seconds`. It does `per` units of work."""
    call()  # may build, compile or capture
    _durations(call, seconds / 5, 0)
    return _summary(_durations(call, seconds, _FEWEST), per)


def measure_stages(stages: Callable[[], Iterator[str]], seconds: float) -> dict[str, Timing]:
    """Time each stage of work that yields a stage's name when that stage has finished."""
    durations: dict[str, list[float]] = {}

    def run_once() -> None:
        start = time.perf_counter()
        for name in stages():
            durations.setdefault(name, []).append(time.perf_counter() - start)
            start = time.perf_counter()

    runs = measure(run_once, seconds).runs
    return {name: _summary(stage[-runs:], 1) for name, stage in durations.items()}


def _medians(rounds: list[list[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Each call's median in seconds, and whether it is stable, from durations shaped (rounds, calls).

    Other work on the machine slows a whole round. So each duration is taken relative to its round's geometric mean,
    and the median of those ratios is scaled by the median round.
    """
    logs = np.log(rounds)
    count, calls = logs.shape
    levels = logs.mean(1, keepdims=True) if calls > 1 else np.zeros((count, 1))
    ratios = logs - levels
    reach = min(0.5, 0.98 / count**0.5)  # the ranks that bound a median's 95% interval: 1.96 binomial deviations
    low, middle, high = np.quantile(ratios, [0.5 - reach, 0.5, 0.5 + reach], axis=0)
    stable = ((high - low) / 2 <= STABLE_WITHIN) & (count >= _STABLE_ROUNDS)
    return np.exp(middle + np.median(levels)), stable


def _take_turn(call: Callable[[], object], rewarm: bool) -> list[float]:
    if rewarm:
        call()
    durations = _durations(call, _TURN_SECONDS, 1)
    return durations[1:] or durations  # a short call's first run meets the previous call's caches


def measure_in_turns(calls: Sequence[Callable[[], object]], seconds: float, rewarm: bool = False) -> list[Timing]:
    """Time the calls one after another, round after round, until every median is stable.

    Args:
        seconds: the most time to spend for each call. Three rounds are always run.
        rewarm: start each turn with an untimed run, for calls that may evict each other's compiled graphs.
    """
    for call in calls:
        call()  # may build, compile or capture
    durations: list[list[float]] = [[] for _ in calls]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds * len(calls)
    while True:
        turns = [_take_turn(call, rewarm) for call in calls]
        for so_far, turn in zip(durations, turns, strict=True):
            so_far.extend(turn)
        rounds.append([float(np.median(turn)) for turn in turns])
        medians, stable = _medians(rounds)
        if len(rounds) >= _FEWEST and (stable.all() or time.perf_counter() >= deadline):
            break
    return [
        replace(_summary(timed, 1), median=1000 * median, stable=is_stable)
        for timed, median, is_stable in zip(durations, medians.tolist(), stable.tolist(), strict=True)
    ]
