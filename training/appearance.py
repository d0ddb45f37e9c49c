"""Random changes to an RGB crop's pixel values, for the cameras and palettes that users bring."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from ..data.labels import Sample

_ENLARGED = 1.5  # the scale from which a crop looks softer than a photograph
_BLACK_HOT, _FALSE_COLOUR = 0.27, 0.23  # shares of the thermal crops
_PALETTES = (
    cv2.COLORMAP_INFERNO,  # close to the cameras' "ironbow"
    cv2.COLORMAP_MAGMA,
    cv2.COLORMAP_PLASMA,
    cv2.COLORMAP_HOT,
    cv2.COLORMAP_VIRIDIS,
    # Rainbows are the hardest, as their brightness does not rise with the temperature.
    *[cv2.COLORMAP_JET] * 3,
    *[cv2.COLORMAP_TURBO] * 2,
)
_GREY_TOLERANCE = 8  # levels; JPEG leaves a little colour in a grey picture


@dataclass(frozen=True)
class ThermalSample(Sample):
    """A white-hot thermal image, which a camera could as well show in another palette."""


def is_grey(image: np.ndarray) -> bool:
    return bool(np.ptp(image[::16, ::16], axis=2).max() <= _GREY_TOLERANCE)


def shade(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random gamma, gain and offset. Some are strong, as radar is shown as power, as amplitude or in decibels."""
    low, high = ((-0.8, -0.3), (0.8, 0.0)) if rng.random() < 0.25 else ((-0.35, -0.35), (0.35, 0.25))
    gamma, gain = np.exp(rng.uniform(low, high))
    curve = 255 * gain * np.linspace(0, 1, 256) ** gamma + rng.uniform(-15, 15)
    return cv2.LUT(image, curve.clip(0, 255).round().astype(np.uint8))


def repaint(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A white-hot image as it is, in black-hot, or in false colour."""
    draw = rng.random()
    if draw < _BLACK_HOT:
        return 255 - image
    if draw < _BLACK_HOT + _FALSE_COLOUR:
        painted = cv2.applyColorMap(image, _PALETTES[rng.integers(len(_PALETTES))])
        return cv2.cvtColor(painted, cv2.COLOR_BGR2RGB)
    return image


def recolour(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random saturation, white balance and hue. Some hues are far off, as in infrared photographs."""
    hue = rng.uniform(-math.pi, math.pi) if rng.random() < 0.3 else rng.uniform(-0.3, 0.3)
    saturation = 0.0 if rng.random() < 0.05 else math.exp(rng.uniform(-0.5, 0.8))
    grey = np.full((3, 3), 1 / 3)
    turn = cv2.Rodrigues(np.full(3, hue / math.sqrt(3)))[0]  # about the grey axis
    balance = np.exp(rng.uniform(-0.08, 0.08, (3, 1)))
    return cv2.transform(image, balance * (grey + saturation * (turn - grey)))


def _sharpen(image: np.ndarray, sigma: float, amount: float) -> np.ndarray:
    """An unsharp mask. A negative `amount` blurs."""
    return cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (0, 0), sigma), -amount, 0)


def degrade(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give some grey crops another camera's sharpness, noise and uneven background."""
    if rng.random() < 0.3:
        image = _sharpen(image, 1.0, rng.uniform(-0.8, 1.0))
    if rng.random() < 0.3:
        height, width = image.shape[:2]
        patches = cv2.resize(rng.normal(0, rng.uniform(0, 20), (4, 4)), (width, height), interpolation=cv2.INTER_CUBIC)
        grain = rng.uniform(0, 5) * rng.standard_normal((height, width), np.float32)
        image = cv2.add(image, cv2.merge([(patches + grain).astype(np.int16)] * 3), dtype=cv2.CV_8U)
    return image


def refocus(image: np.ndarray, rng: np.random.Generator, scale: float) -> np.ndarray:
    """Blur or sharpen a crop that was enlarged by `scale`, so that softness does not give an object's size away."""
    if scale > _ENLARGED and rng.random() < 0.5:
        # Each pixel goes to the nearer of its neighbourhood's extremes, which turns ramps back into edges.
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (3, 3) if scale < 2.5 else (5, 5))
        darkest, brightest = cv2.erode(image, disc), cv2.dilate(image, disc)
        nearer_dark = cv2.cvtColor(image - darkest, cv2.COLOR_RGB2GRAY) < cv2.cvtColor(
            brightest - image, cv2.COLOR_RGB2GRAY
        )
        return cv2.GaussianBlur(np.where(nearer_dark[..., None], darkest, brightest), (0, 0), rng.uniform(0.4, 0.9))
    return _sharpen(image, 0.8 * max(1.0, scale), rng.uniform(-0.5, 1.5))


def add_detail(image: np.ndarray, source: np.ndarray, rng: np.random.Generator, scale: float) -> np.ndarray:
    """Lay fine texture from elsewhere in `source` over an enlarged crop, as a closer camera would see some."""
    height, width = image.shape[:2]
    if scale <= _ENLARGED or source.shape[0] < height or source.shape[1] < width or rng.random() < 0.4:
        return image
    top, left = rng.integers(source.shape[0] - height + 1), rng.integers(source.shape[1] - width + 1)
    patch = source[top : top + height, left : left + width]
    detail = cv2.subtract(patch, cv2.GaussianBlur(patch, (0, 0), 1.2), dtype=cv2.CV_16S)
    return cv2.addWeighted(image, 1, detail, rng.uniform(0.2, 1.0), 0, dtype=cv2.CV_8U)


def vary(image: np.ndarray, source: np.ndarray, rng: np.random.Generator, scale: float) -> np.ndarray:
    """All the changes that suit a crop of `source` which was enlarged by `scale`."""
    image = shade(image, rng)
    if is_grey(source):
        return degrade(image, rng)
    return add_detail(refocus(recolour(image, rng), rng, scale), source, rng, scale)
