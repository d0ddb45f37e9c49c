"""Random changes to an RGB crop's pixel values, for the cameras and palettes that users bring."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from ..data.labels import Sample

_BLACK_HOT, _FALSE_COLOUR = 0.2, 0.25  # shares of the thermal crops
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


def refocus(image: np.ndarray, rng: np.random.Generator, scale: float) -> np.ndarray:
    """Blur or sharpen a crop that was enlarged by `scale`, so that softness does not give an object's size away."""
    blurred = cv2.GaussianBlur(image, (0, 0), 0.8 * max(1.0, scale))
    amount = rng.uniform(-0.5, 1.5)
    return cv2.addWeighted(image, 1 + amount, blurred, -amount, 0)
