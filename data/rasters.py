"""Georeferenced, deep, multi-band and very large images, through rasterio."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio import warp
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp
from rasterio.errors import RasterioError
from rasterio.transform import GCPTransformer

from ..errors import DiffdetError, first_line, quietly
from ..geometry.tiles import Window
from .levels import Levels, Reading, as_floats, to_rgb
from .scenes import Scene

MAX_PIXELS, MAX_SIDE, MAX_BLOCK_BYTES = 10_000_000_000, 200_000, 512 << 20
_DRIVERS = ["GTiff", "JP2OpenJPEG", "JPEG", "PNG", "BMP"]  # others, such as VRT, can lead to further files and hosts
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A file is opened for each read: closing it empties GDAL's block cache, which would grow with the scene."""
    try:
        with rasterio.Env():
            with quietly():  # about a missing georeference
                dataset = rasterio.io.DatasetReader(path.absolute(), driver=_DRIVERS)
            with dataset:
                yield dataset
    except (RasterioError, CPLE_BaseError) as error:
        cause = first_line(error.__cause__ or error)
        raise DiffdetError(
            f"cannot read the image {path}, which is damaged or cut short ({cause}); replace it"
        ) from error


class Raster(Scene):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._reading = path, reading
        self._strip: tuple[slice, np.ndarray] | None = None
        with _opened(path) as dataset:
            height, width, _ = self.shape = (dataset.height, dataset.width, 3)
            if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
                raise DiffdetError(
                    f"{path} is {width} x {height}, over {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side; cut it up"
                )
            (rows, cols), kind, colours = dataset.block_shapes[0], dataset.dtypes[0], dataset.colorinterp
            sample_bytes = np.dtype(kind.replace("complex_int16", "complex64")).itemsize
            if rows * cols * dataset.count * sample_bytes > MAX_BLOCK_BYTES:
                raise DiffdetError(f"{path} is stored in blocks of over {MAX_BLOCK_BYTES >> 20} MB; save it with tiles")
            tagged = [colours.index(colour) for colour in _RGB] if set(_RGB) <= set(colours) else []
            self._bands = [band + 1 for band in reading.choose(dataset.count, path, tagged)]
            self._deep, self._in_strips, self._palette = kind != "uint8", cols == width, None
            if colours[self._bands[0] - 1] == ColorInterp.palette:
                table = dataset.colormap(self._bands[0])
                self._palette, self._deep = np.array([table[i][:3] for i in range(len(table))], np.uint8), False
            dataset.read(self._bands[-1], window=((height - 1, height), (width - 1, width)))  # fails if cut short

    def _read(self, rows: slice, cols: slice) -> np.ndarray:
        spans = rows.indices(self.shape[0])[:2], cols.indices(self.shape[1])[:2]
        with _opened(self.path) as dataset:
            planes = dataset.read(self._bands, window=spans, masked=True)
        samples = planes.data.transpose(1, 2, 0)
        if self._palette is not None:
            samples = self._palette.take(samples[..., 0], 0, mode="clip")
        if not planes.mask.any():
            return samples
        # One band of a real colour may happen to equal the no-data value.
        return np.ma.array(samples, mask=np.broadcast_to(planes.mask.all(0)[..., None], samples.shape))

    def _samples(self, window: Window) -> np.ndarray:
        if not self._in_strips:
            return self._read(*window)
        # A strip is decoded across the whole width, so a row of tiles shares one read.
        if not self._strip or self._strip[0] != window[0]:
            self._strip = None
            self._strip = window[0], self._read(window[0], slice(None))
        return self._strip[1][:, window[1]].copy()

    @functools.cached_property
    def levels(self) -> Levels | None:
        return self._reading.levels_of(lambda window: as_floats(self._samples(window)), self.shape, self._deep)

    def __getitem__(self, window: Window) -> np.ndarray:
        levels = self.levels
        return to_rgb(self._samples(window), levels)


def to_wgs84(path: Path, points: np.ndarray) -> np.ndarray:
    """Points (..., 2) in a file's pixels as longitude and latitude, by its transform or its control points."""
    x, y = points.reshape(-1, 2).astype(np.float64).T
    with _opened(path) as dataset:
        (controls, system), affine = dataset.gcps, dataset.transform
        if dataset.crs and not affine.is_identity:
            system, (x, y) = dataset.crs, np.reshape(affine[:6], (2, 3)) @ [x, y, np.ones_like(x)]
        elif not (controls and system):
            raise DiffdetError(f"{path} has no georeference; leave out the format geojson")
        elif len(x):
            with GCPTransformer(controls) as transformer:
                x, y = transformer.xy(y, x, offset="ul")
        try:
            return np.column_stack(warp.transform(system, "EPSG:4326", x, y)).reshape(points.shape)
        except CPLE_BaseError as error:
            raise DiffdetError(f"{path} cannot be placed in WGS84 ({first_line(error)}); reproject it") from error
