"""Between an image as it is stored and as it is seen, for the eight orientations of TIFF and EXIF."""

from typing import NamedTuple

import numpy as np

from ..geometry.tiles import Window


class Orientation(NamedTuple):
    """To see the image, reverse its stored rows or columns, and then transpose it."""

    reverse_rows: bool = False
    reverse_columns: bool = False
    transpose: bool = False

    @classmethod
    def of(cls, tag: object) -> "Orientation":
        """Viewers take any value but 2 to 8 for upright."""
        return cls(tag in (3, 4, 6, 7), tag in (2, 3, 7, 8), tag in (5, 6, 7, 8))

    def seen_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return (width, height, 3) if self.transpose else (height, width, 3)

    def seen(self, stored: np.ndarray) -> np.ndarray:
        """A view of samples (h, w, bands)."""
        view = stored[:: -1 if self.reverse_rows else 1, :: -1 if self.reverse_columns else 1]
        return view.swapaxes(0, 1) if self.transpose else view

    def stored_window(self, window: Window, seen_shape: tuple[int, ...]) -> Window:
        (top, bottom, _), (left, right, _) = window[0].indices(seen_shape[0]), window[1].indices(seen_shape[1])
        corners = self.stored_points(np.array([[left, top], [right, bottom]]), seen_shape)
        (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
        return slice(top, bottom), slice(left, right)

    def stored_points(self, points: np.ndarray, seen_shape: tuple[int, ...]) -> np.ndarray:
        """Points (..., 2), as x and y."""
        size = np.array(seen_shape[1::-1])
        if self.transpose:
            points, size = points[..., ::-1], size[::-1]
        return np.where([self.reverse_columns, self.reverse_rows], size - points, points)
