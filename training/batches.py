"""Training batches: which images come when, and their views with their labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, get_worker_info

from ..data.images import open_image, read_image
from ..data.labels import Sample
from ..errors import DiffdetError
from ..geometry.boxes import from_xyxy, to_xyxy, transform
from ..geometry.overlap import visible_fraction
from ..geometry.resize import padded
from ..models.spec import ModelSpec
from . import appearance, views
from .presets import Recipe

PADDING, IGNORED = -1, -2
"""Labels of rows that are no object, and of objects that are neither taught nor penalised."""

_VISIBLE = 0.6  # an oriented object with less of its area in view is ignored
_DECODED_BYTES = 2 << 30  # over all the workers of a process

_TAUGHT_ZOOM = 1.5  # a crop that is enlarged more shows sizes that a teacher may not know


@dataclass(frozen=True)
class UntaughtSample(Sample):
    """An image of a kind that the teacher does not know, which is learnt from its labels alone."""


class View(NamedTuple):
    """One training image."""

    image: np.ndarray  # (h, w, 3) uint8
    boxes: np.ndarray  # (objects, 5)
    labels: np.ndarray  # (objects,)
    original: np.ndarray  # (h, w, 3): the image before its pixel values were changed
    taught: np.ndarray  # (h, w) bool: where a teacher applies


class Batch(NamedTuple):
    """Views that are padded to one size and one number of objects."""

    images: Tensor  # (batch, H, W, 3) uint8
    sizes: Tensor  # (batch, 2): height and width before padding
    boxes: Tensor  # (batch, objects, 5)
    labels: Tensor  # (batch, objects)
    class_images: Tensor  # (classes,): in how many of the dataset's images each class appears
    originals: Tensor  # (batch, H, W, 3) uint8: what a teacher sees
    taught: Tensor  # (batch, H, W) bool

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


def _padded_stack(images: Sequence[np.ndarray]) -> Tensor:
    """Images (h, w, ...) of several sizes, in the corner of one array of zeros."""
    height, width = (padded(max(image.shape[axis] for image in images)) for axis in range(2))
    stack = np.zeros((len(images), height, width, *images[0].shape[2:]), images[0].dtype)
    for slot, image in zip(stack, images, strict=True):
        slot[: image.shape[0], : image.shape[1]] = image
    return torch.from_numpy(stack)


def _classes_in(sample: Sample, classes: Sequence[str]) -> np.ndarray:
    """The indices of the classes that have an object in the image which is not difficult."""
    labels = sample.labels(classes)
    return np.unique(labels[(labels >= 0) & ~sample.difficult])


class Batches(Dataset[Batch | DiffdetError]):
    """The batch of each iteration. It depends on the seed and the iteration alone, so runs resume exactly."""

    def __init__(self, samples: Sequence[Sample], spec: ModelSpec, recipe: Recipe, share: slice = slice(None)) -> None:
        self.samples, self.spec, self.recipe, self._share = samples, spec, recipe, share
        present = [_classes_in(sample, spec.classes) for sample in samples]
        self.class_images = np.bincount(np.concatenate(present), minlength=len(spec.classes))
        # LVIS's repeat factors: sqrt(threshold / share) of an image's rarest class, and at least 1.
        factors = np.sqrt(recipe.repeat_below * len(samples) / self.class_images.clip(1))
        repeats = np.array([factors[labels].max(initial=1) for labels in present])
        if recipe.repeat_crowded:  # a crop shows only a small part of a crowded or large image
            objects = np.array([(sample.labels(spec.classes) >= 0).sum() for sample in samples])
            areas = np.array([np.prod(spec.resize.scaled(open_image(sample.image).shape)) for sample in samples])
            repeats = np.maximum(repeats, objects**recipe.repeat_crowded) * np.maximum(areas / np.median(areas), 1)
        self._repeats = repeats.cumsum()
        self.epoch = round(self._repeats[-1])
        self._ordered_epoch, self._order = -1, np.empty(0, int)
        self._decoded: dict[Path, np.ndarray] = {}
        self._decoded_bytes = 0

    def sample_at(self, number: int) -> Sample:
        """The sample that the run's `number`th view is of."""
        epoch, position = divmod(number, self.epoch)
        if self._ordered_epoch != epoch:
            # Evenly spaced marks from a random start round each image's repeats up or down, and keep their sum.
            rng = np.random.default_rng([self.recipe.seed, 0, epoch])
            marks = (np.arange(self.epoch) + rng.random()) * self._repeats[-1] / self.epoch
            self._ordered_epoch, self._order = epoch, rng.permutation(np.searchsorted(self._repeats, marks))
        return self.samples[self._order[position]]

    def __getitem__(self, iteration: int) -> Batch | DiffdetError:
        numbers = range(iteration * self.recipe.batch, (iteration + 1) * self.recipe.batch)[self._share]
        try:
            return self.collate([self.view(number) for number in numbers])
        except DiffdetError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def collate(self, shown: Sequence[View]) -> Batch:
        # One row of padding always follows, so a batch without objects needs no special case.
        boxes = [torch.tensor(np.vstack([view.boxes, np.ones(5)]), dtype=torch.float32) for view in shown]
        labels = [torch.tensor([*view.labels, PADDING]) for view in shown]
        return Batch(
            images=_padded_stack([view.image for view in shown]),
            sizes=torch.tensor([view.image.shape[:2] for view in shown]).float(),
            boxes=pad_sequence(boxes, True, 1.0),
            labels=pad_sequence(labels, True, PADDING),
            class_images=torch.tensor(self.class_images),
            originals=_padded_stack([view.original for view in shown]),
            taught=_padded_stack([view.taught for view in shown]),
        )

    def view(self, number: int) -> View:
        """The run's `number`th image, with its boxes and labels."""
        recipe, sample = self.recipe, self.sample_at(number)
        rng, side = np.random.default_rng([recipe.seed, 1, number]), recipe.crop or 0
        if not side or rng.random() >= recipe.stitched:
            return self._view(sample, rng, (side, side))
        # Crops of two images side by side, so that a seam is no object and a neighbour's scenery is no evidence.
        axis, seam = rng.integers(2), rng.integers(side // 4, 3 * side // 4)
        sizes = np.where(np.arange(2) == axis, [[seam], [side - seam]], side)
        other = self.samples[int(np.searchsorted(self._repeats, rng.random() * self._repeats[-1]))]
        first, second = self._view(sample, rng, sizes[0]), self._view(other, rng, sizes[1])
        second.boxes[:, axis] += seam
        return View(
            image=np.concatenate([first.image, second.image], 1 - axis),
            boxes=np.vstack([first.boxes, second.boxes]),
            labels=np.concatenate([first.labels, second.labels]),
            original=np.concatenate([first.original, second.original], 1 - axis),
            taught=np.concatenate([first.taught, second.taught], 1 - axis),
        )

    def _read(self, path: Path) -> np.ndarray:
        """Decoding takes longer than all else that a crop needs, so a small dataset stays in memory."""
        if path in self._decoded:
            return self._decoded[path]
        image, worker = read_image(path), get_worker_info()
        if self._decoded_bytes + image.nbytes <= _DECODED_BYTES / (worker.num_workers if worker else 1):
            self._decoded[path] = image
            self._decoded_bytes += image.nbytes
        return image

    def _view(self, sample: Sample, rng: np.random.Generator, crop: ArrayLike) -> View:
        spec, recipe, source = self.spec, self.recipe, self._read(sample.image)
        labels = np.where(sample.difficult, IGNORED, sample.labels(spec.classes))
        wanted = (labels != -1) & (sample.boxes[:, 3] > 0)  # other classes are background
        boxes, labels, extent = sample.boxes[wanted], labels[wanted], np.array(source.shape[1::-1])

        if recipe.crop:
            grey = appearance.is_grey(source)
            matrix, size = views.cropped(extent, spec.resize, rng, boxes, crop, recipe.zoom, grey)
        elif recipe.scales:
            matrix, size = views.rescaled(extent, spec.resize, rng)
        else:
            matrix, size = views.flipped(extent, spec.resize, rng)
        scale = float(np.hypot(*matrix[0, :2]))
        original = views.warp(source, matrix, size)
        image = appearance.vary(original, source, rng, scale) if recipe.crop else original
        if isinstance(sample, appearance.ThermalSample):
            image = appearance.repaint(image, rng)
        # The mean normalises to 0, like the padding at inference.
        outside = views.outside(extent, matrix, size)
        image[outside] = original[outside] = np.round(spec.pixel_mean)
        zoom = scale / spec.resize.factor(tuple(extent))
        taught = np.full(outside.shape, zoom <= _TAUGHT_ZOOM and not isinstance(sample, UntaughtSample))

        boxes = transform(boxes, matrix)
        if spec.upright:
            boxes = from_xyxy(to_xyxy(boxes).clip(0, np.tile(size, 2)))
            seen = (boxes[:, 2:4] >= 1).all(1)
        else:
            visible = visible_fraction(boxes, size)
            labels, seen = np.where(visible < _VISIBLE, IGNORED, labels), visible > 0.05
        return View(image, boxes[seen], labels[seen], original, taught)
