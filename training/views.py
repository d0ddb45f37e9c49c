"""Ways to place an image in a training view. Each gives an affine map (2, 3) and the view's (w, h)."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike

from ..geometry.resize import Resize

Placement = tuple[np.ndarray, np.ndarray]

_JITTER = 0.35  # the usual change of scale, as a logarithm
_SMALLEST_ZOOM = 0.6


def _window(corner: np.ndarray, extent: np.ndarray, scale: float, flips: np.ndarray) -> Placement:
    size = np.maximum(np.round(extent * scale), 1)
    signs = (1.0 - 2 * flips) * size / extent
    return np.column_stack([np.diag(signs), size * flips - signs * corner]), size.astype(int)


def flipped(extent: np.ndarray, rule: Resize, rng: np.random.Generator) -> Placement:
    """The whole image, flipped at random on each axis."""
    return _window(np.zeros(2), extent, rule.factor(tuple(extent)), rng.random(2) < 0.5)


def rescaled(extent: np.ndarray, rule: Resize, rng: np.random.Generator) -> Placement:
    """DETR's augmentation: a flip, half the time a crop, and a short side of 0.6 to 1 times the rule's."""
    corner, window = np.zeros(2), extent
    if rng.random() < 0.5:  # as if 384 to 600 pixels were cut from the image at a short side of 400 to 600
        window = np.minimum(extent, rng.uniform(384, 600, 2) * extent.min() / rng.choice([400, 500, 600]))
        corner = rng.random(2) * (extent - window)
    short_side = rule.short_side * rng.integers(15, 26) / 25
    scale = min(short_side / window.min(), rule.long_side / window.max())
    return _window(corner, window, scale, np.array([rng.random() < 0.5, False]))


def cropped(
    extent: np.ndarray,
    rule: Resize,
    rng: np.random.Generator,
    boxes: np.ndarray,
    size: ArrayLike,
    zoom: float,
    grey: bool,
) -> Placement:
    """A turned and scaled crop of `size` = (w, h), which mostly holds one of the objects.

    Some crops are enlarged up to `zoom` times. Colour photographs come from any height and camera, so most of theirs
    are. Many `grey` crops keep their pixels, since resampling smooths the speckle that is seen at inference.
    """
    scale, angle, side = rule.factor(tuple(extent)), 0.0, np.asarray(size)
    untouched, zoomed, turned = (0.3, 0.25, 0.3) if grey else (0.1, 0.75, 0.5)
    if rng.random() >= untouched:
        low, high = -_JITTER, _JITTER
        if zoom > 1 and rng.random() < zoomed:
            fitting = 0.6 * side.max() / (scale * np.median(boxes[:, 2])) if len(boxes) else zoom
            low, high = math.log(_SMALLEST_ZOOM), max(_JITTER, math.log(min(zoom, fitting)))
        scale *= math.exp(rng.uniform(low, high))
        angle = rng.uniform(-math.pi, math.pi) if rng.random() < turned else 0.0
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    linear = scale * turn * [rng.choice([-1, 1]), 1]
    if len(boxes) and rng.random() < 0.7:
        source = boxes[rng.integers(len(boxes)), :2] + rng.uniform(-0.4, 0.4, 2) * side / scale
    else:
        source = rng.random(2) * extent
    margin = np.minimum(0.45 * side / scale, extent / 2)  # little of the crop is spent outside the image
    source = source.clip(margin, extent - margin)
    return np.column_stack([linear, np.round(side / 2 - linear @ source)]), side


def warp(image: np.ndarray, matrix: np.ndarray, size: np.ndarray, border: int = cv2.BORDER_REPLICATE) -> np.ndarray:
    """The view's pixels."""
    # OpenCV puts a pixel's centre at its index; boxes put it half a pixel further on.
    shifted = np.column_stack([matrix[:, :2], matrix @ [0.5, 0.5, 1] - 0.5])
    return cv2.warpAffine(image, shifted, tuple(size), borderMode=border)


def outside(extent: np.ndarray, matrix: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Which of the view's pixels (h, w) lie beyond the image."""
    return warp(np.ones(extent[::-1], np.uint8), matrix, size, cv2.BORDER_CONSTANT) == 0
