"""Convert between an image as it is stored and upright, for the eight orientations of TIFF and EXIF."""

from typing import NamedTuple

import numpy as np

from ..geometry.tiles import Window


class Orientation(NamedTuple):
    """How to make a stored image upright: reverse its rows or columns, and then transpose it."""

    reverse_rows: bool = False
    reverse_columns: bool = False
    transpose: bool = False

    @classmethod
    def of(cls, tag: object) -> "Orientation":
        """Interpret the value of an orientation tag. As in viewers, any value but 2 to 8 means upright."""
        return cls(tag in (3, 4, 6, 7), tag in (2, 3, 7, 8), tag in (5, 6, 7, 8))

    def upright_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """Return the shape of the upright RGB image, given the stored height and width."""
        return (width, height, 3) if self.transpose else (height, width, 3)

    def to_upright(self, stored: np.ndarray) -> np.ndarray:
        """Return an upright view of stored samples (h, w, bands)."""
        view = stored
        if self.reverse_rows:
            view = view[::-1]
        if self.reverse_columns:
            view = view[:, ::-1]
        return view.swapaxes(0, 1) if self.transpose else view

    def stored_window(self, window: Window, upright_shape: tuple[int, ...]) -> Window:
        """Return the stored rows and columns that hold a window of the upright image."""
        top, bottom, _ = window[0].indices(upright_shape[0])
        left, right, _ = window[1].indices(upright_shape[1])
        corners = self.stored_points(np.array([[left, top], [right, bottom]]), upright_shape)
        (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
        return slice(top, bottom), slice(left, right)

    def stored_points(self, points: np.ndarray, upright_shape: tuple[int, ...]) -> np.ndarray:
        """Convert points (..., 2), as x and y, from the upright image to the stored one."""
        size = np.array(upright_shape[1::-1])
        if self.transpose:
            points, size = points[..., ::-1], size[::-1]
        return np.where([self.reverse_columns, self.reverse_rows], size - points, points)
