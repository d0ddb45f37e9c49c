"""Ways to place an image in a training view. Each gives an affine map (2, 3) and the view's (w, h)."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike

from ..geometry.resize import Resize

View = tuple[np.ndarray, np.ndarray]


def _window(corner: np.ndarray, extent: np.ndarray, scale: float, flips: np.ndarray) -> View:
    size = np.maximum(np.round(extent * scale), 1)
    signs = (1.0 - 2 * flips) * size / extent
    return np.column_stack([np.diag(signs), size * flips - signs * corner]), size.astype(int)


def flipped(extent: np.ndarray, rule: Resize, rng: np.random.Generator) -> View:
    """The whole image, flipped at random on each axis."""
    return _window(np.zeros(2), extent, rule.factor(tuple(extent)), rng.random(2) < 0.5)


def rescaled(extent: np.ndarray, rule: Resize, rng: np.random.Generator) -> View:
    """DETR's: a flip, half the time a crop, and a short side of 0.6 to 1 times the rule's."""
    corner, window = np.zeros(2), extent
    if rng.random() < 0.5:  # as if 384 to 600 pixels were cut from the image at a short side of 400 to 600
        window = np.minimum(extent, rng.uniform(384, 600, 2) * extent.min() / rng.choice([400, 500, 600]))
        corner = rng.random(2) * (extent - window)
    short_side = rule.short_side * rng.integers(15, 26) / 25
    scale = min(short_side / window.min(), rule.long_side / window.max())
    return _window(corner, window, scale, np.array([rng.random() < 0.5, False]))


def cropped(extent: np.ndarray, rule: Resize, rng: np.random.Generator, boxes: np.ndarray, size: ArrayLike) -> View:
    """A turned and scaled crop of `size` = (w, h), which mostly holds one of the objects."""
    scale, angle, side = rule.factor(tuple(extent)), 0.0, np.asarray(size)
    # Some crops keep the pixels as they are, since resampling smooths the speckle seen at inference.
    if rng.random() < 0.7:
        scale *= math.exp(rng.uniform(-0.35, 0.35))
        angle = rng.uniform(-math.pi, math.pi) if rng.random() < 0.3 else 0.0
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    linear = scale * turn * [rng.choice([-1, 1]), 1]
    if len(boxes) and rng.random() < 0.7:
        source = boxes[rng.integers(len(boxes)), :2] + rng.uniform(-0.4, 0.4, 2) * side / scale
    else:
        source = rng.random(2) * extent
    margin = np.minimum(0.45 * side / scale, extent / 2)  # little of the crop is spent outside the image
    source = source.clip(margin, extent - margin)
    return np.column_stack([linear, np.round(side / 2 - linear @ source)]), side


def shade(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random gamma, gain and offset."""
    gamma, gain = np.exp(rng.uniform(-0.35, 0.35, 2))
    curve = 255 * gain * np.linspace(0, 1, 256) ** gamma + rng.uniform(-15, 15)
    return cv2.LUT(image, curve.clip(0, 255).round().astype(np.uint8))
