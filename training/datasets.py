"""The datasets of a run: the images to learn from, and those to validate on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..data.labels import Sample, read_dataset
from ..data.labels.layout import SPLITS
from ..errors import DiffdetError
from .appearance import ThermalSample
from .batches import UntaughtSample

_VAL_SPLITS = tuple(name for name in SPLITS["val"] if name != "test")  # weights are never chosen on a test set
_MOST_VAL_IMAGES = 200  # of each dataset, so that validation stays a small part of a run


class ValImages(NamedTuple):
    samples: list[Sample]
    left_out: list[str]  # for each dataset that gave none, why


@dataclass(frozen=True)
class Datasets:
    """The paths of a run's datasets, by how they are used."""

    ordinary: Sequence[Path] = ()
    thermal: Sequence[Path] = ()  # white-hot, and also learnt in other palettes
    untaught: Sequence[Path] = ()  # learnt without the teacher
    val: Sequence[Path] = ()  # validated on whole, in place of the others' `val` splits
    split: str | None = None  # by default `train`
    images: Path | None = None  # their folder, if it is not beside the labels

    def read_train(self) -> list[Sample]:
        samples: list[Sample] = []
        splits = [self.split] if self.split else SPLITS["train"]
        for kind, paths in (Sample, self.ordinary), (UntaughtSample, self.untaught), (ThermalSample, self.thermal):
            for path in paths:
                read = read_dataset(path, splits, self.images, strict=bool(self.split))
                samples += [kind(**vars(sample)) for sample in read]
        if not samples:
            raise DiffdetError("there is nothing to train on; name a dataset")
        return samples

    def read_val(self, train: Sequence[Sample], classes: Sequence[str]) -> ValImages:
        """The images to validate on. There are none if no dataset has a `val` split with objects of `classes`."""
        if self.val:
            samples, left_out = ValImages([sample for path in self.val for sample in read_dataset(path)], [])
        else:
            samples, left_out = self._read_val_splits()
        learnt = {sample.image.resolve() for sample in train}
        samples = [sample for sample in samples if sample.image.resolve() not in learnt]
        if any(((sample.labels(classes) >= 0) & ~sample.difficult).any() for sample in samples):
            return ValImages(samples, left_out)
        if self.val:
            raise DiffdetError(f"--val has no object of {', '.join(classes[:20])} outside the training images")
        return ValImages([], left_out)

    def _read_val_splits(self) -> ValImages:
        if self.split and "val" in self.split.lower():
            return ValImages([], [f"the split {self.split} is trained on"])
        found = ValImages([], [])
        for path in dict.fromkeys([*self.ordinary, *self.untaught, *self.thermal]):
            try:
                samples = read_dataset(path, _VAL_SPLITS, self.images, strict=True)
            except DiffdetError as error:
                found.left_out.append(str(error).partition("; ")[0])  # the remedy that follows is meant for `eval`
            else:
                found.samples.extend(samples[:: math.ceil(len(samples) / _MOST_VAL_IMAGES)])
        return found
