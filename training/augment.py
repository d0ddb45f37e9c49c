"""Training batches: randomly placed views of labelled images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from ..data.images import Resize, padded, read_image
from ..data.labels import Sample
from ..errors import DiffdetError
from ..geometry.boxes import transform
from ..geometry.overlap import intersection
from ..models.pyramid import PIXEL_MEAN
from ..models.spec import ModelSpec
from .presets import Recipe

PADDING, IGNORED = -1, -2
"""Labels of rows that are no object, and of objects that are neither taught nor penalised."""

_FILL = tuple(round(value) for value in PIXEL_MEAN)  # normalises to 0, like padding at inference
_VISIBLE = 0.6  # an object with less of its area in view is ignored


class Batch(NamedTuple):
    images: Tensor  # (batch, side, side, 3) uint8
    boxes: Tensor  # (batch, objects, 5)
    labels: Tensor  # (batch, objects)


def _flip_whole(extent: np.ndarray, scale: float, rng: np.random.Generator) -> np.ndarray:
    flips = rng.random(2) < 0.5
    return scale * np.column_stack([np.diag(1.0 - 2 * flips), extent * flips])


def _place_crop(extent: np.ndarray, scale: float, boxes: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    # Some crops keep the pixels as they are, since resampling smooths the speckle seen at inference.
    angle = 0.0
    if rng.random() < 0.75:
        scale *= math.exp(rng.uniform(-0.45, 0.5))
        angle = rng.uniform(-math.pi, math.pi) if rng.random() < 0.5 else 0.0
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    linear = scale * turn * [rng.choice([-1, 1]), 1]
    if len(boxes) and rng.random() < 0.7:
        source, target = boxes[rng.integers(len(boxes)), :2], rng.uniform(0.1, 0.9, 2) * side
    else:
        source, target = rng.uniform(0.1, 0.9, 2) * extent, np.full(2, side / 2)
    return np.column_stack([linear, np.round(target - linear @ source)])


def _shade(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    gamma, gain = np.exp(rng.uniform(-0.35, 0.35, 2))
    curve = 255 * gain * np.linspace(0, 1, 256) ** gamma + rng.uniform(-15, 15)
    return cv2.LUT(image, curve.clip(0, 255).round().astype(np.uint8))


class Batches(Dataset[Batch | DiffdetError]):
    """The batch of each iteration. It depends on the seed and the iteration alone, so runs resume exactly."""

    def __init__(self, samples: Sequence[Sample], spec: ModelSpec, recipe: Recipe) -> None:
        self.samples, self.classes, self.recipe = samples, spec.classes, recipe
        self.resize = Resize(spec.size, spec.size, spec.enlarge)
        self.side = padded(recipe.crop or spec.size)

    def __getitem__(self, iteration: int) -> Batch | DiffdetError:
        first = iteration * self.recipe.batch
        try:
            images, boxes, labels = zip(*map(self.view, range(first, first + self.recipe.batch)), strict=True)
        except DiffdetError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        # One row of padding always follows, so a batch without objects needs no special case.
        rows = [torch.cat([b, torch.ones(1, 5)]) for b in boxes]
        tags = [torch.cat([t, torch.tensor([PADDING])]) for t in labels]
        return Batch(torch.stack(images), pad_sequence(rows, True, 1.0), pad_sequence(tags, True, PADDING))

    def view(self, number: int) -> tuple[Tensor, Tensor, Tensor]:
        """The run's `number`th image, with its boxes and labels."""
        epoch, position = divmod(number, len(self.samples))
        order = np.random.default_rng([self.recipe.seed, 0, epoch]).permutation(len(self.samples))
        sample, rng = self.samples[order[position]], np.random.default_rng([self.recipe.seed, 1, number])
        image = read_image(sample.image)
        labels = np.where(sample.difficult, IGNORED, sample.labels(self.classes))
        wanted = (labels != -1) & (sample.boxes[:, 3] > 0)  # other classes are background
        boxes, labels = sample.boxes[wanted], labels[wanted]

        extent, scale = np.array(image.shape[1::-1]), self.resize.factor(*image.shape[:2])
        if self.recipe.crop:
            matrix, image = _place_crop(extent, scale, boxes, self.side, rng), _shade(image, rng)
        else:
            matrix = _flip_whole(extent, scale, rng)
        # OpenCV puts a pixel's centre at its index; boxes put it half a pixel further on.
        shifted = np.column_stack([matrix[:, :2], matrix @ [0.5, 0.5, 1] - 0.5])
        image = cv2.warpAffine(image, shifted, (self.side, self.side), borderValue=_FILL)

        boxes = transform(boxes, matrix)
        frame = np.broadcast_to(np.array([0.5, 0.5, 1, 1, 0]) * self.side, boxes.shape)
        visible = intersection(boxes, frame) / (boxes[:, 2] * boxes[:, 3])
        labels, seen = np.where(visible < _VISIBLE, IGNORED, labels), visible > 0.05
        return torch.from_numpy(image), torch.from_numpy(boxes[seen]).float(), torch.from_numpy(labels[seen])
