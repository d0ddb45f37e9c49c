"""Georeferenced, deep, multi-band and very large images, through rasterio."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from rasterio.enums import ColorInterp, MaskFlags

from ..errors import DiffdetError
from ..geometry.tiles import Window
from . import tiff
from .gdal import open_metadata, open_pixels
from .levels import ReadOptions, to_rgb
from .measuring import Levels
from .orientation import Orientation
from .scenes import Scene
from .sidecars import mask_file, sidecars

MAX_PIXELS, MAX_SIDE, MAX_BLOCK_BYTES = 10_000_000_000, 200_000, 512 << 20
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_BLACK_INK = 3


class Raster(Scene):
    """Bands are counted from 0 here, and from 1 by GDAL."""

    def __init__(self, path: Path, read_options: ReadOptions, tags: tiff.Tags) -> None:
        self.path, self._reading, self._tags = path, read_options, tags
        self.orientation = Orientation.of(tags.orientation)
        self._inks, self._lab = tags.photometric == tiff.CMYK, tags.photometric == tiff.CIELAB
        self._raw = self._inks or self._lab
        self._strip: tuple[slice, np.ndarray] | None = None
        if tags.photometric == tiff.YCBCR and not tags.jpeg and self.orientation != Orientation():
            # GDAL has libtiff convert these colours, which turns each block on its own.
            raise DiffdetError(f"{path} is both turned and stored as YCbCr; save it as RGB")
        with open_pixels(path, self._raw) as dataset:
            self._read_layout(dataset)
            self._read_meaning(dataset)
            flags = dataset.mask_flag_enums[0]
            self._has_mask = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags
            size = height, width = dataset.shape
            dataset.read(self._bands[-1] + 1, window=((height - 1, height), (width - 1, width)))  # fails if cut short
        if sidecars(path):
            with open_metadata(path, self._raw) as dataset:
                self._read_meaning(dataset)
        self._mask_file = mask_file(path)
        if self._mask_file:
            _check_mask(self._mask_file, size)

    def _read_layout(self, dataset: Any) -> None:
        height, width = dataset.shape
        if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
            raise DiffdetError(
                f"{self.path} is {width} x {height}, over {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side; cut it up"
            )
        rows, columns = dataset.block_shapes[0]
        self._dtype = np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64"))
        if rows * columns * dataset.count * self._dtype.itemsize > MAX_BLOCK_BYTES:
            raise DiffdetError(
                f"{self.path} is stored in blocks of over {MAX_BLOCK_BYTES >> 20} MB; save it with tiles"
            )
        self.shape = self.orientation.seen_shape(height, width)
        # A strip is decoded across the whole width, so a row of tiles shares one read.
        self._in_strips = columns == width and not self.orientation.transpose

    def _read_meaning(self, dataset: Any) -> None:
        colours, extras = list(dataset.colorinterp), self._tags.extra_samples
        extra_kinds = dict(enumerate(extras, dataset.count - len(extras)))
        alphas = [
            band
            for band, colour in enumerate(colours)
            if colour == ColorInterp.alpha or extra_kinds.get(band) in (tiff.PREMULTIPLIED_ALPHA, tiff.STRAIGHT_ALPHA)
        ]
        if set(_RGB) <= set(colours):
            usual = [colours.index(colour) for colour in _RGB]
        else:
            others = [band for band in range(dataset.count) if band not in alphas]
            usual = others[:3] if len(others) >= 3 else others[:1]
        self._bands = self._reading.choose(dataset.count, self.path, usual)
        # A band that the user asks to see is data: many tools tag near infrared as alpha.
        self._alpha = next((band for band in alphas if band not in self._bands), None)
        self._premultiplied = self._alpha is not None and extra_kinds.get(self._alpha) == tiff.PREMULTIPLIED_ALPHA

        first = self._bands[0]
        self._no_data = dataset.nodatavals[first]
        scale, offset = dataset.scales[first], dataset.offsets[first]
        self._unit = (scale, offset) if scale > 0 else (1.0, 0.0)
        stated_bits = dataset.tags(first + 1, ns="IMAGE_STRUCTURE").get("NBITS", "")
        bits = int(stated_bits) if stated_bits.isdecimal() and int(stated_bits) else 8 * self._dtype.itemsize
        self._full = 2**bits - 1 if self._dtype.kind == "u" else 1
        self._inverted = self._tags.photometric == tiff.WHITE_IS_ZERO
        self._table: np.ndarray | None = None  # (values, 1 or 3): the 8-bit colour of each stored value
        if colours[first] == ColorInterp.palette and not self._inverted:  # GDAL makes up a palette for that
            palette = dataset.colormap(first + 1)
            self._table = np.array([palette[value][:3] for value in range(len(palette))], np.uint8)
        elif self._dtype == np.uint8 and (bits < 8 or self._inverted):
            greys = np.linspace(0, 255, self._full + 1).round().astype(np.uint8)
            self._table = (greys[::-1] if self._inverted else greys)[:, None]
            self._inverted = False

    def _read(self, rows: slice, columns: slice) -> np.ndarray:
        """Samples (h, w, 1 or 3) of a stored window, masked where there are no data."""
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        wanted = [0, 1, 2] if self._lab else list(self._bands)
        if self._inks:
            wanted.append(_BLACK_INK)
        if self._alpha is not None:
            wanted.append(self._alpha)
        with open_pixels(self.path, self._raw) as dataset:
            planes = dataset.read([band + 1 for band in wanted], window=window)
            absent = dataset.read_masks(1, window=window) == 0 if self._has_mask else np.zeros(planes.shape[1:], bool)
        if self._mask_file:
            with open_pixels(self._mask_file) as dataset:
                absent |= dataset.read(1, window=window) == 0
        if self._alpha is not None:
            absent |= planes[-1] == 0
        if self._no_data is not None:  # one band of a real colour may happen to equal it
            with np.errstate(over="ignore"):
                absent |= (planes[: len(self._bands)] == self._no_data).all(0)
        samples = self._colours(planes).transpose(1, 2, 0)
        return np.ma.array(samples, mask=np.broadcast_to(absent[..., None], samples.shape)) if absent.any() else samples

    def _colours(self, planes: np.ndarray) -> np.ndarray:
        """(1 or 3, h, w), from the chosen bands, which black ink and alpha may follow."""
        if self._lab:
            lab = Image.frombytes("LAB", planes.shape[:0:-1], planes[:3].transpose(1, 2, 0).tobytes())
            return np.asarray(lab.convert("RGB")).transpose(2, 0, 1).take(self._bands, axis=0, mode="clip")
        colours = planes[: len(self._bands)]
        if self._premultiplied:
            straight = colours * (self._full / np.where(planes[-1] > 0, planes[-1], 1).astype(np.float32))
            colours = (straight.round().clip(0, self._full) if self._full > 1 else straight).astype(self._dtype)
        if self._inks:
            paper = 1 - planes[len(self._bands)] / np.float32(self._full)
            colours = ((self._full - colours) * paper).round().astype(self._dtype)
        if self._table is None:
            return colours
        if self._table.shape[1] == 1:
            return self._table[:, 0].take(colours, mode="clip")
        return self._table.T.take(colours[0], axis=1, mode="clip")

    def _samples(self, window: Window) -> np.ndarray:
        if not self._in_strips:
            return self.orientation.seen(self._read(*self.orientation.stored_window(window, self.shape)))
        if not self._strip or self._strip[0] != window[0]:
            self._strip = None  # frees the last one first
            stored = self.orientation.stored_window((window[0], slice(None)), self.shape)
            self._strip = window[0], self.orientation.seen(self._read(*stored))
        return self._strip[1][:, window[1]].copy()

    @functools.cached_property
    def levels(self) -> Levels | None:
        dtype = self._dtype if self._table is None else self._table.dtype
        return self._reading.levels_of(self._samples, self.shape, dtype, *self._unit)

    def __getitem__(self, window: Window) -> np.ndarray:
        levels = self.levels
        return to_rgb(self._samples(window), levels, self._inverted)


def _check_mask(path: Path, size: tuple[int, int]) -> None:
    with path.open("rb") as file:
        if not file.read(4).startswith(tiff.SIGNATURES):
            raise DiffdetError(f"the mask {path} is not a TIFF, and might name other files; remove it")
    with open_pixels(path) as dataset:
        if dataset.shape != size:
            raise DiffdetError(f"the mask {path} has another size than its image; remove it")
