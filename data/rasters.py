"""Read georeferenced, high-bit-depth, multi-band and very large images with rasterio."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from ..errors import DiffdetError
from ..geometry.tiles import Window
from . import tiff
from .gdal import open_metadata, open_pixels
from .levels import ReadOptions, to_rgb
from .measuring import Levels
from .orientation import Orientation
from .scenes import Scene
from .sidecars import mask_file, sidecars

MAX_PIXELS = 10_000_000_000
MAX_SIDE = 200_000
MAX_BLOCK_BYTES = 512 << 20
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_BLACK_BAND = 3


class Raster(Scene):
    """A TIFF or JPEG 2000 file that is read one window at a time. Bands count from 0 here, and from 1 in GDAL."""

    def __init__(self, path: Path, read_options: ReadOptions, tags: tiff.Tags) -> None:
        self.path, self._read_options, self._tags = path, read_options, tags
        self.orientation = Orientation.of(tags.orientation)
        self._cmyk, self._lab = tags.photometric == tiff.CMYK, tags.photometric == tiff.CIELAB
        self._raw = self._cmyk or self._lab
        self._last_strip: tuple[slice, np.ndarray] | None = None
        if tags.photometric == tiff.YCBCR and not tags.jpeg and self.orientation != Orientation():
            # GDAL has libtiff convert these colours, which rotates each block separately.
            raise DiffdetError(f"{path} is both rotated and stored as YCbCr; save it as RGB")
        with open_pixels(path, self._raw) as dataset:
            self._read_layout(dataset)
            self._read_band_metadata(dataset)
            flags = dataset.mask_flag_enums[0]
            self._has_mask = MaskFlags.per_dataset in flags and MaskFlags.alpha not in flags
            height, width = dataset.shape
            dataset.read(self._bands[-1] + 1, window=((height - 1, height), (width - 1, width)))  # fails if cut short
        if sidecars(path):
            with open_metadata(path, self._raw) as dataset:
                self._read_band_metadata(dataset)
        self._mask_file = mask_file(path)
        if self._mask_file:
            _check_mask(self._mask_file, (height, width))

    def _read_layout(self, dataset: DatasetReader) -> None:
        """Check the limits of size, and note the shape, the sample type and whether the file is stored in strips."""
        height, width = dataset.shape
        if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
            raise DiffdetError(
                f"{self.path} is {width} x {height}, over {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side; "
                "split it into parts"
            )
        rows, columns = dataset.block_shapes[0]
        self._dtype = np.dtype(dataset.dtypes[0].replace("complex_int16", "complex64"))
        if rows * columns * dataset.count * self._dtype.itemsize > MAX_BLOCK_BYTES:
            raise DiffdetError(
                f"{self.path} is stored in blocks of over {MAX_BLOCK_BYTES >> 20} MB; save it with tiles"
            )
        self.shape = self.orientation.upright_shape(height, width)
        # A strip is decoded across the whole width, so a row of tiles shares one read.
        self._in_strips = columns == width and not self.orientation.transpose

    def _read_band_metadata(self, dataset: DatasetReader) -> None:
        """Choose the bands, and note the alpha band, no-data value, unit, bit depth and palette."""
        colours, extras = list(dataset.colorinterp), self._tags.extra_samples
        extra_kinds = dict(enumerate(extras, dataset.count - len(extras)))
        alphas = [
            band
            for band, colour in enumerate(colours)
            if colour == ColorInterp.alpha or extra_kinds.get(band) in (tiff.PREMULTIPLIED_ALPHA, tiff.STRAIGHT_ALPHA)
        ]
        if set(_RGB) <= set(colours):
            default_bands = [colours.index(colour) for colour in _RGB]
        else:
            others = [band for band in range(dataset.count) if band not in alphas]
            default_bands = others[:3] if len(others) >= 3 else others[:1]
        self._bands = self._read_options.band_indices(dataset.count, self.path, default_bands)
        # A band that the user asks to see is data: many tools tag near infrared as alpha.
        self._alpha = next((band for band in alphas if band not in self._bands), None)
        self._premultiplied = self._alpha is not None and extra_kinds.get(self._alpha) == tiff.PREMULTIPLIED_ALPHA

        first = self._bands[0]
        self._no_data = dataset.nodatavals[first]
        scale, offset = float(dataset.scales[first]), float(dataset.offsets[first])
        self._scale: float = scale if scale > 0 else 1.0
        self._offset: float = offset if scale > 0 else 0.0
        stated_bits = dataset.tags(first + 1, ns="IMAGE_STRUCTURE").get("NBITS", "")
        bits = int(stated_bits) if stated_bits.isdecimal() and int(stated_bits) else 8 * self._dtype.itemsize
        self._max_value = 2**bits - 1 if self._dtype.kind == "u" else 1
        self._inverted = self._tags.photometric == tiff.WHITE_IS_ZERO
        # The 8-bit colour of each stored value, shaped (values, 1 or 3).
        self._lookup_table: np.ndarray | None = None
        if colours[first] == ColorInterp.palette and not self._inverted:  # GDAL invents a palette if inverted
            palette = dataset.colormap(first + 1)
            self._lookup_table = np.array([palette[value][:3] for value in range(len(palette))], np.uint8)
        elif self._dtype == np.uint8 and (bits < 8 or self._inverted):
            greys = np.linspace(0, 255, self._max_value + 1).round().astype(np.uint8)
            self._lookup_table = (greys[::-1] if self._inverted else greys)[:, None]
            self._inverted = False

    def _read(self, rows: slice, columns: slice) -> np.ndarray:
        """Return the samples (h, w, 1 or 3) of a window of the stored image, masked where there are no data."""
        window = (rows.start, rows.stop), (columns.start, columns.stop)
        bands = [0, 1, 2] if self._lab else list(self._bands)
        if self._cmyk:
            bands.append(_BLACK_BAND)
        if self._alpha is not None:
            bands.append(self._alpha)
        with open_pixels(self.path, self._raw) as dataset:
            planes = dataset.read([band + 1 for band in bands], window=window)
            no_data = dataset.read_masks(1, window=window) == 0 if self._has_mask else np.zeros(planes.shape[1:], bool)
        if self._mask_file:
            with open_pixels(self._mask_file) as dataset:
                no_data |= dataset.read(1, window=window) == 0
        if self._alpha is not None:
            no_data |= planes[-1] == 0
        if self._no_data is not None:  # all bands must equal it, as one band of a real colour may by chance
            with np.errstate(over="ignore"):
                no_data |= (planes[: len(self._bands)] == self._no_data).all(0)
        samples = self._colours(planes).transpose(1, 2, 0)
        return (
            np.ma.array(samples, mask=np.broadcast_to(no_data[..., None], samples.shape)) if no_data.any() else samples
        )

    def _colours(self, planes: np.ndarray) -> np.ndarray:
        """Return grey or RGB planes (1 or 3, h, w). `planes` holds the chosen bands, and then any black and alpha."""
        if self._lab:
            _, height, width = planes.shape
            lab = Image.frombytes("LAB", (width, height), planes[:3].transpose(1, 2, 0).tobytes())
            return np.asarray(lab.convert("RGB")).transpose(2, 0, 1).take(self._bands, axis=0, mode="clip")
        colours = planes[: len(self._bands)]
        if self._premultiplied:
            straight = colours * (self._max_value / np.where(planes[-1] > 0, planes[-1], 1).astype(np.float32))
            colours = (straight.round().clip(0, self._max_value) if self._max_value > 1 else straight).astype(
                self._dtype
            )
        if self._cmyk:
            paper = 1 - planes[len(self._bands)] / np.float32(self._max_value)
            colours = ((self._max_value - colours) * paper).round().astype(self._dtype)
        if self._lookup_table is None:
            return colours
        if self._lookup_table.shape[1] == 1:
            return self._lookup_table[:, 0].take(colours, mode="clip")
        return self._lookup_table.T.take(colours[0], axis=1, mode="clip")

    def _samples(self, window: Window) -> np.ndarray:
        """Return the samples (h, w, 1 or 3) of a window of the upright image."""
        if not self._in_strips:
            return self.orientation.to_upright(self._read(*self.orientation.stored_window(window, self.shape)))
        if not self._last_strip or self._last_strip[0] != window[0]:
            self._last_strip = None  # free the previous strip before reading the next
            stored = self.orientation.stored_window((window[0], slice(None)), self.shape)
            self._last_strip = window[0], self.orientation.to_upright(self._read(*stored))
        return self._last_strip[1][:, window[1]].copy()

    @functools.cached_property
    def levels(self) -> Levels | None:
        dtype = self._dtype if self._lookup_table is None else self._lookup_table.dtype
        return self._read_options.levels_of(self._samples, self.shape, dtype, self._scale, self._offset)

    def __getitem__(self, window: Window) -> np.ndarray:
        levels = self.levels
        return to_rgb(self._samples(window), levels, self._inverted)


def _check_mask(path: Path, size: tuple[int, int]) -> None:
    with path.open("rb") as file:
        if not file.read(4).startswith(tiff.SIGNATURES):
            raise DiffdetError(f"the mask {path} is not a TIFF, and might name other files; remove it")
    with open_pixels(path) as dataset:
        if dataset.shape != size:
            raise DiffdetError(f"the mask {path} differs in size from its image; remove it")
