"""Times calls on the wall clock. A call must not return before its work is done."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

_MIN_RUNS, _MAX_RUNS = 3, 2000
_MIN_SECONDS_PER_ROUND = 0.01  # When calls are interleaved, a shorter call is repeated within each round.
_MIN_STABLE_ROUNDS = 20  # Fewer rounds say little about p90.
STABLE_WITHIN = 0.015
"""A median is stable once its 95% confidence interval reaches no further than this share to either side."""


@dataclass(frozen=True)
class Timing:
    """The percentiles of a call's duration, in milliseconds, and the number of runs behind them."""

    median: float
    p90: float
    p99: float
    runs: int
    p10: float | None = None
    stable: bool | None = None  # whether the median had settled; only `measure_interleaved` tests that

    def __str__(self) -> str:
        return f"{self.median:9.3f} {self.p90:9.3f} {self.p99:9.3f} {self.runs:6}"


HEADING = f"{'median ms':>9} {'p90':>9} {'p99':>9} {'runs':>6}"


def _durations(call: Callable[[], object], seconds: float, min_runs: int) -> list[float]:
    """Repeat `call` for about `seconds`, and at least `min_runs` times. Return each run's duration in seconds."""
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < min_runs or (len(durations) < _MAX_RUNS and time.perf_counter() < deadline):
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return durations


def _summary(durations: list[float], per: int) -> Timing:
    p10, median, p90, p99 = np.percentile(np.array(durations) * 1000 / per, [10, 50, 90, 99]).tolist()
    return Timing(median, p90, p99, len(durations), p10)


def measure(call: Callable[[], object], seconds: float, per: int = 1) -> Timing:
    """Warm up, and then time `call` for about `seconds`. If one call handles `per` items, the timing is for one."""
    call()  # may build, compile or capture
    _durations(call, seconds / 5, 0)
    return _summary(_durations(call, seconds, _MIN_RUNS), per)


def measure_stages(stages: Callable[[], Iterator[str]], seconds: float) -> dict[str, Timing]:
    """Time each stage of some work. `stages()` must do the work, and yield each stage's name when it has finished."""
    durations: dict[str, list[float]] = {}

    def run_once() -> None:
        start = time.perf_counter()
        for name in stages():
            durations.setdefault(name, []).append(time.perf_counter() - start)
            start = time.perf_counter()

    runs = measure(run_once, seconds).runs
    return {name: _summary(stage[-runs:], 1) for name, stage in durations.items()}


def _medians(rounds: list[list[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Return each call's median in seconds, and whether it is stable, from durations shaped (rounds, calls).

    Other work on the machine slows a whole round. So each duration is taken relative to its round's geometric mean,
    and the median of those ratios is scaled by the median round.
    """
    logs = np.log(rounds)
    count, calls = logs.shape
    round_means = logs.mean(1, keepdims=True) if calls > 1 else np.zeros((count, 1))
    ratios = logs - round_means
    # A median's 95% confidence interval spans the quantiles within 1.96 binomial standard deviations of 0.5.
    reach = min(0.5, 0.98 / count**0.5)
    low, middle, high = np.quantile(ratios, [0.5 - reach, 0.5, 0.5 + reach], axis=0)
    stable = ((high - low) / 2 <= STABLE_WITHIN) & (count >= _MIN_STABLE_ROUNDS)
    return np.exp(middle + np.median(round_means)), stable


def _time_in_round(call: Callable[[], object], rewarm: bool) -> list[float]:
    if rewarm:
        call()
    durations = _durations(call, _MIN_SECONDS_PER_ROUND, 1)
    if len(durations) > 1:
        return durations[1:]  # The first run finds the caches filled by the previous call, which slows a short call.
    return durations


def measure_interleaved(calls: Sequence[Callable[[], object]], seconds: float, rewarm: bool = False) -> list[Timing]:
    """Time the calls interleaved, one after another in each round, until every median is stable.

    Args:
        calls: the calls to compare.
        seconds: the most time to spend on each call. At least three rounds are run.
        rewarm: whether each call first runs untimed in every round, as calls may evict each other's compiled graphs.

    Returns:
        One timing for each call.
    """
    for call in calls:
        call()  # may build, compile or capture
    durations: list[list[float]] = [[] for _ in calls]
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds * len(calls)
    while True:
        this_round = [_time_in_round(call, rewarm) for call in calls]
        for all_runs, new_runs in zip(durations, this_round, strict=True):
            all_runs.extend(new_runs)
        rounds.append([float(np.median(new_runs)) for new_runs in this_round])
        medians, stable = _medians(rounds)
        if len(rounds) >= _MIN_RUNS and (stable.all() or time.perf_counter() >= deadline):
            break
    return [
        replace(_summary(timed, 1), median=1000 * median, stable=is_stable)
        for timed, median, is_stable in zip(durations, medians.tolist(), stable.tolist(), strict=True)
    ]
