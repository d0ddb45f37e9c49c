"""A radar-like scene drawn from random numbers, for the demo, the probe and benchmarks."""

import cv2
import numpy as np

_BERTH = 128  # pixels of sea that hold at most one ship


def radar_scene(height: int = 384, width: int = 512, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Bright hulls on a speckled sea: an RGB image, and its ships' boxes (n, 5)."""
    rng = np.random.default_rng(seed)
    swell = cv2.resize(rng.normal(size=(6, 8)), (width, height), interpolation=cv2.INTER_CUBIC)
    power = 18.0**2 * np.exp(0.25 * swell)
    y, x = np.mgrid[:_BERTH, :_BERTH] + 0.5
    ships: list[tuple[float, ...]] = []
    for top in range(0, height - _BERTH + 1, _BERTH):
        for left in range(0, width - _BERTH + 1, _BERTH):
            if ships and rng.random() < 0.3:
                continue
            (cx, cy), length, angle = rng.uniform(44, 84, 2), rng.uniform(30, 76), rng.uniform(-1.57, 1.57)
            beam = length / rng.uniform(3.2, 4.5)
            along = ((x - cx) * np.cos(angle) + (y - cy) * np.sin(angle)) / (length / 2)
            across = ((y - cy) * np.cos(angle) - (x - cx) * np.sin(angle)) / (beam / 2)
            hull = np.abs(along) ** 4 + across**2 < 0.9
            structure = np.exp(1.8 * cv2.GaussianBlur(rng.normal(size=hull.shape), (0, 0), 1.2))
            power[top : top + _BERTH, left : left + _BERTH] += 215.0**2 * hull * structure
            ships.append((left + cx, top + cy, length, beam, angle))
    amplitude = cv2.GaussianBlur(np.sqrt(power * rng.gamma(2, 1 / 2, power.shape)), (0, 0), 0.7)
    grey = amplitude.clip(0, 255).astype(np.uint8)
    return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), np.array(ships).reshape(-1, 5)
