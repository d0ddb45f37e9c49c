"""Images that are read only where and when they are sliced."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TypeAlias

import cv2
import numpy as np

from ..errors import DiffdetError
from ..geometry.tiles import Window
from .measuring import Levels
from .orientation import Orientation

MAX_PIXELS = 150_000_000
"""The most pixels that an image may have if it is held whole in memory."""

_BLOCK_SIDE = 1024


class Scene(ABC):
    """An image file that acts as an 8-bit RGB array, and is read only when its pixels are needed.

    `scene[rows, columns]` reads a window given by two slices, and `np.asarray(scene)` reads the whole image. Both raise
    `DiffdetError` if the file is damaged, and the latter also if it has over 150 million pixels.

    Attributes:
        path: the file.
        shape: (height, width, 3) of the upright image.
    """

    path: Path
    shape: tuple[int, int, int]
    orientation = Orientation()
    """How the stored pixels are rotated or mirrored to make the image upright."""

    @property
    def levels(self) -> Levels | None:
        """The stored values that become 0 and 255, or None if 8-bit samples stay as they are."""
        return None

    @abstractmethod
    def __getitem__(self, window: Window) -> np.ndarray: ...

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        if self.shape[0] * self.shape[1] > MAX_PIXELS:
            raise DiffdetError(f"{self.path} has over {MAX_PIXELS:,} pixels, too many to read whole; use tiles")
        return self[0 : self.shape[0], 0 : self.shape[1]]


Pixels: TypeAlias = np.ndarray | Scene


def overview(image: Pixels, limit: int) -> tuple[np.ndarray, int]:
    """Return the image shrunk by a whole factor until no side exceeds `limit`, and that factor."""
    height, width = image.shape[:2]
    factor = math.ceil(max(height, width) / limit)
    if factor == 1:
        return np.asarray(image), 1
    small = np.empty((math.ceil(height / factor), math.ceil(width / factor), 3), np.uint8)
    side = max(1, _BLOCK_SIDE // factor)  # of a block once it is shrunk
    for top in range(0, small.shape[0], side):
        for left in range(0, small.shape[1], side):
            target = small[top : top + side, left : left + side]
            block = image[top * factor : (top + side) * factor, left * factor : (left + side) * factor]
            target[:] = cv2.resize(block, target.shape[1::-1], interpolation=cv2.INTER_AREA)
    return small, factor
