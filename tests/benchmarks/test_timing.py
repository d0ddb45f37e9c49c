"""The logic of timing, on a test double of the clock. No test here checks a speed."""

import numpy as np
import pytest
from diffdet.benchmarks import timing


class ClockDouble:
    """Only the calls that it makes advance it."""

    def __init__(self):
        self.now, self.order = 0.0, []

    def call(self, name, cost):
        def run():
            self.order.append(name)
            self.now += cost()

        return run


@pytest.fixture
def clock(monkeypatch):
    double = ClockDouble()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: double.now)
    return double


def test_percentiles_leave_out_the_warm_up(clock):
    result = timing.measure(clock.call("a", iter([9.0, 0.002, 0.004, 0.006]).__next__), seconds=0, per=2)
    assert (result.median, result.p90, result.runs) == pytest.approx((2, 2.8, 3))


def test_calls_take_turns_and_stop_once_stable(clock):
    a, b = timing.measure_interleaved([clock.call("a", lambda: 0.02), clock.call("b", lambda: 0.03)], seconds=100)
    assert "".join(clock.order) == "ab" * (1 + 20)
    assert (a.median, b.median, b.p10, b.runs) == pytest.approx((20, 30, 30, 20)) and a.stable and b.stable


def test_noise_takes_more_rounds_and_a_median_that_never_settles_is_marked(clock):
    random = np.random.default_rng(0)

    def calls(noise):
        return [clock.call(name, lambda: 0.05 * random.lognormal(0, noise)) for name in "abc"]

    assert all(one.stable and 20 < one.runs < 500 for one in timing.measure_interleaved(calls(0.1), seconds=100))
    start = clock.now
    assert not any(one.stable for one in timing.measure_interleaved(calls(0.5), seconds=2))
    assert 6 < clock.now - start < 7


def test_one_call_alone_is_stable_or_not_by_its_spread(clock):
    random = np.random.default_rng(0)
    (alone,) = timing.measure_interleaved([clock.call("a", lambda: random.uniform(0.02, 0.06))], seconds=2)
    assert not alone.stable and alone.p10 < alone.median < alone.p90


@pytest.mark.parametrize("seed", range(10))
def test_a_machine_whose_load_changes_does_not_reorder_close_calls(clock, seed):
    random = np.random.default_rng(seed)
    load = random.integers(1, 5, 1000)  # the number of busy processes in each second

    def cost(seconds):
        return lambda: seconds * load[int(clock.now)] * random.lognormal(0, 0.03)

    calls = [clock.call(steps, cost(0.05 + 0.0015 * steps)) for steps in (1, 2, 3, 4)]
    medians = [one.median for one in timing.measure_interleaved(calls, seconds=10)]
    assert medians == sorted(medians)


@pytest.mark.parametrize(("cost", "rewarm"), [(0.001, False), (0.02, True)])
def test_the_cost_of_changing_calls_is_not_timed(clock, cost, rewarm):
    def after_another():
        return cost * (5 if clock.order[-2:] in (["a", "b"], ["b", "a"]) else 1)

    timings = timing.measure_interleaved([clock.call(name, after_another) for name in "ab"], 0, rewarm)
    assert [one.p99 for one in timings] == pytest.approx([1000 * cost] * 2)
