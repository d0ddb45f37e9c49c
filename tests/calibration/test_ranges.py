import numpy as np
import pytest
from diffdet.calibration import METHODS
from diffdet.calibration.ranges import Histogram
from hypothesis import given
from hypothesis import strategies as st


def histogram(*parts):
    counted = Histogram()
    for part in parts:
        counted.add(np.float32(part))
    return counted


@given(st.integers(0, 2**32), st.floats(1e-6, 1e6))
def test_the_percentile_is_numpys_at_any_scale_and_in_any_order(seed, scale):
    values = scale * np.random.default_rng(seed).laplace(size=200_000)
    limit = histogram(np.zeros(1000), *values.reshape(4, -1)[::-1]).limit("percentile", np.inf)
    lower, higher = np.sort(abs(values))[[-4, -2]]
    assert lower <= limit <= higher * 1.01


def test_only_max_follows_an_outlier():
    counted = histogram(np.random.default_rng(0).normal(size=10**6), [60])
    limits = [counted.limit(method, 60) for method in METHODS]
    assert limits[0] == 60 and 4 < limits[1] < 5 and 3 < limits[2] < 12


@pytest.mark.parametrize("method", METHODS)
def test_even_values_and_zeros_are_not_clipped(method):
    assert histogram(np.linspace(-2, 2, 10**5)).limit(method, 2) == pytest.approx(2, rel=0.02)
    assert histogram(np.zeros(9)).limit(method, 0) == 0
