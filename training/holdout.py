"""Keeps some images out of training, so that the score threshold is chosen on images that were not learnt."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..data.labels import Sample

_FEWEST = 4  # images from one folder; fewer would give a threshold by chance
_MOST = 100
_RUNS = 4


def split(samples: Sequence[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    """The samples to train on, and about `share` of each folder's to keep apart.

    Those come in a few runs of neighbours by name, since the next frame of a video is nearly the same image.
    """
    folders: dict[Path, set[Path]] = defaultdict(set)
    for sample in samples:
        folders[sample.image.parent].add(sample.image)
    apart: set[Path] = set()
    for images in map(sorted, folders.values()):
        count = min(int(share * len(images)), _MOST)
        if count >= _FEWEST:
            length = count // _RUNS
            for run in range(_RUNS):
                start = ((2 * run + 1) * len(images) // _RUNS - length) // 2
                apart.update(images[start : start + length])
    return [s for s in samples if s.image not in apart], [s for s in samples if s.image in apart]
