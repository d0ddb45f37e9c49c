"""The verdicts of `verify`, on a test double whose true loss is known."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from diffdet.benchmarks.accuracy import match_all
from diffdet.benchmarks.bootstrap import Interval, resample
from diffdet.diagnostics.noninferiority import BEYOND, UNDECIDED, WITHIN, compare_ap50
from diffdet.diagnostics.verify import LIMITS, SEEDS
from synthetic_detector import detect, labelled_images

LIMIT = LIMITS["fp16"].ap50


def trial(seed, images, objects, noise=0.01, lost=0.0):
    """Each side drops a share `noise` of the detections at random. The candidate also drops `lost` at every seed."""
    rng = np.random.default_rng(seed)
    samples = labelled_images(rng, images, objects)
    results = detect(rng, samples, recall=1, jitter=1)
    damaged = [found[rng.random(len(found)) >= lost] for found in results]

    def measure(results):
        seeds = [[found[rng.random(len(found)) >= noise] for found in results] for _ in range(SEEDS)]
        return resample([match_all(samples, each) for each in seeds], resamples=200)

    return compare_ap50(measure(results), measure(damaged), LIMIT, sum(len(sample.boxes) for sample in samples))


def test_a_sound_model_on_200_objects_is_rarely_failed():
    tests = [trial(seed, images=10, objects=20) for seed in range(40)]
    assert sum(test.change.value < -LIMIT for test in tests) >= 8  # which a bare limit would have failed
    assert Counter(test.verdict for test in tests)[BEYOND] <= 1


def test_a_planted_loss_of_two_points_is_caught():
    tests = [trial(seed, images=40, objects=50, lost=0.02) for seed in range(5)]
    assert np.mean([test.change.value for test in tests]) == pytest.approx(-2, abs=0.4)
    assert [test.verdict for test in tests] == [BEYOND] * 5


def test_agreement_proves_little_until_there_are_as_many_objects_as_it_asks_for():
    few = trial(0, images=5, objects=10, noise=0)
    assert (few.change.value, few.verdict, few.objects_needed) == (0, UNDECIDED, 1000)
    assert "about 1,000 are needed" in str(few)
    lucky = replace(few, change=Interval(*(end + 1 for end in few.change)))
    assert lucky.objects_needed == 1000
    enough = trial(0, images=30, objects=40, noise=0)
    assert enough.objects >= 1000 and (enough.verdict, enough.objects_needed) == (WITHIN, None)


def test_a_noisier_model_needs_more_objects():
    quiet, noisy = (trial(0, images=20, objects=20, noise=noise) for noise in (0.01, 0.1))
    centred = [replace(test, change=test.change._replace(value=0)) for test in (quiet, noisy)]
    assert 1000 < centred[0].objects_needed < centred[1].objects_needed / 3
