"""Confidence intervals of AP, by a paired bootstrap over images and seeds.

Detections are matched once. A resample then only weights each image by the number of times that it was drawn. The
draws depend on nothing but the number of images and of seeds, so any two results on one dataset are paired.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..geometry.average_precision import HIT, IGNORED, weighted_average_precision
from .accuracy import COLUMNS, METRICS, THRESHOLDS, Matches, Scorer

RESAMPLES = 1000
CONFIDENCE = 0.95
MIN_IMAGES = 5  # resamples of fewer images are too alike to show the real spread
_BLOCK = 1 << 19  # weights in memory at once: resamples times detections


class Interval(NamedTuple):
    """A measured figure and the ends of its 95% confidence interval, in points of AP."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        """Whether zero lies outside the interval, so that a difference counts as real."""
        return self.low > 0 or self.high < 0

    def __format__(self, spec: str) -> str:
        return "{} [{}, {}]".format(*(format(number, spec or ".2f") for number in self))

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True, eq=False)
class Resampled:
    """One detector's AP, as a mean over its seeds. Subtract two that share a dataset for their paired difference."""

    images: int
    classes: tuple[str, ...]  # those with objects
    values: np.ndarray
    """(1 + resamples, classes, metrics): the measured AP, then each resample's, with NaN where a class is absent."""

    def interval(self, metric: str, name: str | None = None) -> Interval:
        """Return one of `METRICS` with its 95% interval, for the named class or the mean over classes."""
        values = self.values[:, :, list(METRICS).index(metric)]
        if name is not None:
            values = values[:, [self.classes.index(name)]]
        means = np.nanmean(values[~np.isnan(values).all(1)], axis=1, dtype=float)
        low, median, high = np.quantile(means[1:], [(1 - CONFIDENCE) / 2, 0.5, (1 + CONFIDENCE) / 2])
        # Repeated images raise the precision envelope, so resamples of rare classes score above the measurement.
        # Only their spread is wanted, so it is moved to lie round the measurement.
        ends = means[0] + np.array([low, high]) - median
        low, high = ends.clip(0 if means.min() >= 0 else -100, 100).tolist()
        return Interval(float(means[0]), low, high)

    def __sub__(self, other: "Resampled") -> "Resampled":
        if self.images != other.images or set(self.classes) != set(other.classes):
            raise ValueError("a paired difference needs the same images and classes on both sides")
        order = [other.classes.index(name) for name in self.classes]
        return Resampled(self.images, self.classes, self.values - other.values[:, order])


@lru_cache(maxsize=4)
def _draw_counts(items: int, resamples: int, seed: int) -> np.ndarray:
    """Return how often each item is drawn, shaped (1 + resamples, items). The first row is the data as they are."""
    generator = np.random.default_rng(seed)
    counts = np.ones((1 + resamples, items), np.uint8)
    for row in counts[1:]:
        row[:] = np.bincount(generator.integers(items, size=items), minlength=items)
    return counts


def _class_ap(matches: Matches, object_images: np.ndarray, weights: np.ndarray, rule: str) -> np.ndarray:
    """Return one class's AP in percent under each row of image weights, shaped (rows, thresholds)."""
    is_hit, is_ignored = matches.outcomes == HIT, matches.outcomes == IGNORED
    # Detections that are never counted, or that rank below the last hit, cannot change AP.
    relevant = ~is_ignored.all(1)
    relevant[np.flatnonzero(is_hit.any(1)).max(initial=-1) + 1 :] = False
    images = matches.images[relevant]
    hits = [np.flatnonzero(column) for column in is_hit[relevant].T]
    ignored = [np.flatnonzero(column) for column in is_ignored[relevant].T]

    ap = np.empty((len(weights), len(THRESHOLDS)))
    rows = max(1, _BLOCK // max(len(images), len(object_images)))
    for start in range(0, len(weights), rows):
        block = weights[start : start + rows]
        objects = block.take(object_images, axis=1).sum(1, dtype=np.int64)
        drawn = block.take(images, axis=1).astype(np.int32)
        all_ranks = drawn.cumsum(1, dtype=np.int32)
        for column, (hit, skipped) in enumerate(zip(hits, ignored, strict=True)):
            ranks = all_ranks.take(hit, axis=1)
            if len(skipped):
                skipped_weight = np.pad(drawn.take(skipped, axis=1).cumsum(1), ((0, 0), (1, 0)))
                ranks = ranks - skipped_weight.take(np.searchsorted(skipped, hit), axis=1)
            fraction = weighted_average_precision(drawn.take(hit, axis=1), ranks, objects, rule)
            ap[start : start + rows, column] = np.where(objects > 0, 100 * fraction, np.nan)
    return ap


def resample(seeds: Sequence[Scorer], rule: str = "area", resamples: int = RESAMPLES) -> Resampled:
    """Bootstrap one detector's AP, given a `Scorer` for each seed with the same images added in the same order."""
    first = seeds[0]
    image_weights = _draw_counts(first.images, resamples, seed=0)
    seed_weights = _draw_counts(len(seeds), resamples, seed=1) / len(seeds)
    object_images, object_labels = first.objects()
    labels = np.unique(object_labels).tolist()
    values = np.zeros((1 + resamples, len(labels), len(METRICS)))
    for scorer, seed_weight in zip(seeds, seed_weights.T, strict=True):
        for column, label in enumerate(labels):
            ap = _class_ap(scorer.matches()[label], object_images[object_labels == label], image_weights, rule)
            metrics = np.stack([ap[:, COLUMNS[metric]].mean(1) for metric in METRICS], 1)
            values[:, column] += seed_weight[:, None] * metrics
    return Resampled(first.images, tuple(first.classes[label] for label in labels), values)
