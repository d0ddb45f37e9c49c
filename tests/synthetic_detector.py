"""Random labels, and a test double of a detector whose mistakes are set by parameters."""

from pathlib import Path

import numpy as np
from diffdet import Detections
from diffdet.data.labels.sample import LabelledObject, Sample
from diffdet.geometry import le90

CLASSES = ("a", "b")


def labelled_images(rng, count, objects=5, difficult=0.0):
    """Each image has from 1 to twice `objects`, in a row and apart."""
    samples = []
    for number in range(count):
        labelled = [
            LabelledObject(
                [50 + 80 * n, 50, 50, 24, rng.uniform(-1, 1)], CLASSES[rng.integers(2)], rng.random() < difficult
            )
            for n in range(rng.integers(1, 2 * objects))
        ]
        samples.append(Sample.of(Path(f"{number}.png"), labelled))
    return samples


def detect(rng, samples, recall=0.9, jitter=2.0):
    """Finds each object with the probability `recall`, and raises two false alarms in each image."""
    results = []
    for sample in samples:
        seen = rng.random(len(sample.boxes)) < recall
        boxes = np.vstack([sample.boxes[seen], [[50, 150, 50, 24, 0], [130, 150, 50, 24, 0.5]]])
        boxes[:, :2] += rng.normal(0, jitter, (len(boxes), 2))
        scores = np.append(rng.uniform(0.3, 1, seen.sum()), rng.uniform(0, 0.6, 2)).astype(np.float32)
        labels = np.append(sample.labels(CLASSES)[seen], rng.integers(2, size=2))
        results.append(Detections(le90(boxes).astype(np.float32), scores, labels, CLASSES)[np.argsort(-scores)])
    return results
