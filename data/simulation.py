"""A radar-like scene drawn from random numbers, for the demo, the probe and benchmarks."""

import cv2
import numpy as np

_CELL = 128  # pixels; the sea is a grid of such squares, each with one ship at most
_EMPTY_SHARE = 0.3  # of the cells after the first
_SEA_AMPLITUDE, _SHIP_AMPLITUDE = 18.0, 215.0  # grey levels


def radar_scene(height: int = 384, width: int = 512, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Draw bright ships on a speckled sea. The same arguments always give the same scene.

    Args:
        height: in pixels. A scene that is under 128 pixels high or wide has no ships.
        width: in pixels.
        seed: chooses the sea and the ships.

    Returns:
        The image (height, width, 3) in uint8 RGB, and its ships' boxes (n, 5) as (cx, cy, w, h, angle).
    """
    rng = np.random.default_rng(seed)
    swell = cv2.resize(rng.normal(size=(6, 8)), (width, height), interpolation=cv2.INTER_CUBIC)
    power = _SEA_AMPLITUDE**2 * np.exp(0.25 * swell)
    y, x = np.mgrid[:_CELL, :_CELL] + 0.5
    ships: list[tuple[float, ...]] = []
    for top in range(0, height - _CELL + 1, _CELL):
        for left in range(0, width - _CELL + 1, _CELL):
            if ships and rng.random() < _EMPTY_SHARE:
                continue
            cx, cy = rng.uniform(44, 84, 2)
            length, angle = rng.uniform(30, 76), rng.uniform(-1.57, 1.57)
            beam = length / rng.uniform(3.2, 4.5)
            along = ((x - cx) * np.cos(angle) + (y - cy) * np.sin(angle)) / (length / 2)
            across = ((y - cy) * np.cos(angle) - (x - cx) * np.sin(angle)) / (beam / 2)
            hull = np.abs(along) ** 4 + across**2 < 0.9
            structure = np.exp(1.8 * cv2.GaussianBlur(rng.normal(size=hull.shape), (0, 0), 1.2))
            power[top : top + _CELL, left : left + _CELL] += _SHIP_AMPLITUDE**2 * hull * structure
            ships.append((left + cx, top + cy, length, beam, angle))
    speckle = rng.gamma(2, 1 / 2, power.shape)  # that of a radar image with two looks
    amplitude = cv2.GaussianBlur(np.sqrt(power * speckle), (0, 0), 0.7)
    grey = amplitude.clip(0, 255).astype(np.uint8)
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), np.array(ships).reshape(-1, 5)
