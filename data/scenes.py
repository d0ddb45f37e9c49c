"""Images that are read only where and when they are sliced."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, TypeAlias

import cv2
import numpy as np

from ..errors import DiffdetError
from ..geometry.tiles import Window
from .measuring import Levels
from .orientation import Orientation

MAX_PIXELS = 150_000_000
"""Of an image that is held whole in memory."""

_STRIP = 1024


class Scene(ABC):
    """Stands for an 8-bit RGB array: it has a `shape`, `scene[rows, columns]` reads a window, `np.asarray` all."""

    path: Path
    shape: tuple[int, int, int]
    orientation = Orientation()
    """How the file stores what is seen."""

    @property
    def levels(self) -> Levels | None:
        """The stored values that become 0 and 255, or None if 8-bit samples stay as they are."""
        return None

    @abstractmethod
    def __getitem__(self, window: Window) -> np.ndarray: ...

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.shape[0] * self.shape[1] > MAX_PIXELS:
            raise DiffdetError(f"{self.path} has over {MAX_PIXELS:,} pixels, too many to take whole; let it be tiled")
        return self[0 : self.shape[0], 0 : self.shape[1]]


Pixels: TypeAlias = np.ndarray | Scene


def overview(image: Pixels, limit: int) -> tuple[np.ndarray, int]:
    """The image shrunk by a whole factor until no side exceeds `limit`, and that factor."""
    height, width = image.shape[:2]
    factor = math.ceil(max(height, width) / limit)
    if factor == 1:
        return np.asarray(image), 1
    small, side = (
        np.empty((math.ceil(height / factor), math.ceil(width / factor), 3), np.uint8),
        max(1, _STRIP // factor),
    )
    for top in range(0, small.shape[0], side):
        for left in range(0, small.shape[1], side):
            target = small[top : top + side, left : left + side]
            block = image[top * factor : (top + side) * factor, left * factor : (left + side) * factor]
            target[:] = cv2.resize(block, target.shape[1::-1], interpolation=cv2.INTER_AREA)
    return small, factor
