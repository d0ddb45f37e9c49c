"""Training batches: which images come when, and their views with their labels."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from ..data.images import read_image
from ..data.labels import Sample
from ..errors import DiffdetError
from ..geometry.boxes import from_hulls, hulls, transform
from ..geometry.overlap import visible_share
from ..geometry.resize import padded
from ..models.spec import ModelSpec
from . import views
from .presets import Recipe

PADDING, IGNORED = -1, -2
"""Labels of rows that are no object, and of objects that are neither taught nor penalised."""

_VISIBLE = 0.6  # an oriented object with less of its area in view is ignored

View = tuple[np.ndarray, np.ndarray, np.ndarray]
"""An image, its boxes and their labels."""


class Batch(NamedTuple):
    images: Tensor  # (batch, H, W, 3) uint8
    sizes: Tensor  # (batch, 2): height and width before padding
    boxes: Tensor  # (batch, objects, 5)
    labels: Tensor  # (batch, objects)
    class_images: Tensor  # (classes,): in how many of the dataset's images each class appears


class Batches(Dataset[Batch | DiffdetError]):
    """The batch of each iteration. It depends on the seed and the iteration alone, so runs resume exactly."""

    def __init__(self, samples: Sequence[Sample], spec: ModelSpec, recipe: Recipe, share: slice = slice(None)) -> None:
        self.samples, self.spec, self.recipe, self._share = samples, spec, recipe, share
        present = [np.unique(own[(own >= 0) & ~s.difficult]) for s in samples for own in [s.labels(spec.classes)]]
        self.class_images = np.bincount(np.concatenate(present), minlength=len(spec.classes))
        # LVIS's repeat factors: sqrt(threshold / share) of an image's rarest class, and at least 1.
        factors = np.sqrt(recipe.repeat_below * len(samples) / self.class_images.clip(1))
        self._repeats = np.array([factors[labels].max(initial=1) for labels in present]).cumsum()
        self.epoch = round(self._repeats[-1])
        self._order = -1, np.empty(0, int)

    def sample_at(self, number: int) -> Sample:
        epoch, position = divmod(number, self.epoch)
        if self._order[0] != epoch:
            # Evenly spaced marks from a random start round each image's repeats up or down, and keep their sum.
            rng = np.random.default_rng([self.recipe.seed, 0, epoch])
            marks = (np.arange(self.epoch) + rng.random()) * self._repeats[-1] / self.epoch
            self._order = epoch, rng.permutation(np.searchsorted(self._repeats, marks))
        return self.samples[self._order[1][position]]

    def __getitem__(self, iteration: int) -> Batch | DiffdetError:
        numbers = range(iteration * self.recipe.batch, (iteration + 1) * self.recipe.batch)[self._share]
        try:
            images, boxes, labels = zip(*map(self.view, numbers), strict=True)
        except DiffdetError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        sizes = np.array([image.shape[:2] for image in images])
        pixels = np.zeros((len(images), *map(padded, sizes.max(0)), 3), np.uint8)
        for slot, image in zip(pixels, images, strict=True):
            slot[: image.shape[0], : image.shape[1]] = image
        # One row of padding always follows, so a batch without objects needs no special case.
        rows = [torch.tensor(np.vstack([own, np.ones(5)]), dtype=torch.float32) for own in boxes]
        tags = [torch.tensor([*own, PADDING]) for own in labels]
        objects = pad_sequence(rows, True, 1.0), pad_sequence(tags, True, PADDING)
        return Batch(torch.from_numpy(pixels), torch.tensor(sizes).float(), *objects, torch.tensor(self.class_images))

    def view(self, number: int) -> View:
        """The run's `number`th image, with its boxes and labels."""
        recipe, sample = self.recipe, self.sample_at(number)
        rng, side = np.random.default_rng([recipe.seed, 1, number]), recipe.crop or 0
        if not side or rng.random() >= recipe.stitched:
            return self._view(sample, rng, (side, side))
        # Crops of two images side by side, so that a seam is no object and a neighbour's scenery is no evidence.
        axis, seam = rng.integers(2), rng.integers(side // 4, 3 * side // 4)
        sizes = np.where(np.arange(2) == axis, [[seam], [side - seam]], side)
        other = self.samples[int(rng.integers(len(self.samples)))]
        images, boxes, labels = zip(self._view(sample, rng, sizes[0]), self._view(other, rng, sizes[1]), strict=True)
        boxes[1][:, axis] += seam
        return np.concatenate(images, 1 - axis), np.vstack(boxes), np.concatenate(labels)

    def _view(self, sample: Sample, rng: np.random.Generator, crop: ArrayLike) -> View:
        spec, recipe, image = self.spec, self.recipe, read_image(sample.image)
        labels = np.where(sample.difficult, IGNORED, sample.labels(spec.classes))
        wanted = (labels != -1) & (sample.boxes[:, 3] > 0)  # other classes are background
        boxes, labels, extent = sample.boxes[wanted], labels[wanted], np.array(image.shape[1::-1])

        if recipe.crop:
            (matrix, size), image = views.cropped(extent, spec.resize, rng, boxes, crop), views.shade(image, rng)
        else:
            matrix, size = (views.rescaled if recipe.scales else views.flipped)(extent, spec.resize, rng)
        # OpenCV puts a pixel's centre at its index; boxes put it half a pixel further on.
        shifted = np.column_stack([matrix[:, :2], matrix @ [0.5, 0.5, 1] - 0.5])
        # The mean normalises to 0, like the padding at inference.
        image = cv2.warpAffine(image, shifted, tuple(size), borderValue=np.round(spec.pixel_mean).tolist())

        boxes = transform(boxes, matrix)
        if spec.upright:
            boxes = from_hulls(hulls(boxes).clip(0, np.tile(size, 2)))
            seen = (boxes[:, 2:4] >= 1).all(1)
        else:
            visible = visible_share(boxes, size)
            labels, seen = np.where(visible < _VISIBLE, IGNORED, labels), visible > 0.05
        return image, boxes[seen], labels[seen]
