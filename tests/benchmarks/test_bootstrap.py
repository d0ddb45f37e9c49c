import numpy as np
import pytest
from diffdet.benchmarks import bootstrap
from diffdet.benchmarks.accuracy import METRICS, match_all
from diffdet.benchmarks.bootstrap import resample
from synthetic_detector import detect, labelled_images


@pytest.mark.parametrize("rule", ["area", "11-point"])
def test_weighting_images_equals_scoring_the_drawn_images_again(rule, monkeypatch):
    monkeypatch.setattr(bootstrap, "_BLOCK", 100)
    rng = np.random.default_rng(0)
    samples = labelled_images(rng, 6, objects=3, difficult=0.2)
    results = detect(rng, samples)
    values = resample([match_all(samples, results)], rule, resamples=12).values
    for row, counts in zip(values, bootstrap._draw_counts(6, 12, seed=0), strict=True):
        drawn = np.repeat(np.arange(6), counts)
        mean = match_all([samples[i] for i in drawn], [results[i] for i in drawn]).result(rule).mean
        assert np.nanmean(row, 0) == pytest.approx([getattr(mean, metric) for metric in METRICS])


def test_pairing_shows_a_difference_that_the_separate_intervals_hide():
    rng = np.random.default_rng(1)
    samples = labelled_images(rng, 60)
    results = detect(rng, samples)
    worse = [found[1:] if number % 4 == 0 else found for number, found in enumerate(results)]
    first, second = (resample([match_all(samples, each)]) for each in (results, worse))
    assert first.interval("ap50").low < second.interval("ap50").high
    assert (first - second).interval("ap50").excludes_zero
    assert (first - first).interval("map", "a") == (0, 0, 0)
    with pytest.raises(ValueError, match="same images"):
        first - resample([match_all(samples[:9], results[:9])])


def test_seeds_that_disagree_widen_the_interval():
    rng = np.random.default_rng(2)
    samples = labelled_images(rng, 30)
    good, bad = (match_all(samples, detect(rng, samples, recall=recall)) for recall in (0.95, 0.4))
    both = resample([good, bad]).interval("ap50")
    assert both.value == pytest.approx((good.result().mean.ap50 + bad.result().mean.ap50) / 2)
    assert both.low < bad.result().mean.ap50 and both.high > good.result().mean.ap50


def test_intervals_cover_the_ap_of_a_large_sample():
    rng = np.random.default_rng(3)
    samples = labelled_images(rng, 1200)
    results = detect(rng, samples, recall=0.7, jitter=4)
    truth = match_all(samples, results).result().mean.ap50
    parts = [slice(start, start + 30) for start in range(0, 1200, 30)]
    intervals = [resample([match_all(samples[p], results[p])], resamples=200).interval("ap50") for p in parts]
    assert sum(low <= truth <= high for _, low, high in intervals) >= 35  # of 40
    spread = np.std([interval.value for interval in intervals])
    assert np.mean([high - low for _, low, high in intervals]) == pytest.approx(2 * 1.96 * spread, rel=0.25)


def test_resamples_that_all_score_higher_still_give_an_interval_round_the_measurement():
    values = np.append(50, np.linspace(51, 53, 1001))[:, None, None] * np.ones(len(METRICS))
    assert bootstrap.Resampled(9, ("a",), values).interval("map") == pytest.approx((50, 49.05, 50.95))
