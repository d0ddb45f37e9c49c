"""Ordinary image files, through Pillow. They are decoded whole."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from ..errors import DiffdetError, first_line, quietly
from ..geometry.tiles import Window
from . import tiff
from .levels import ReadOptions, convert
from .measuring import Levels
from .orientation import Orientation
from .scenes import MAX_PIXELS, Scene

_FORMATS = ("BMP", "JPEG", "PNG", "TIFF", "WEBP")
_ORIENTATION = 274
_MAX_PLAIN_TIFF = 50_000_000  # pixels; a larger one is better read by window


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open an image and check its header. Failures while decoding it are reported too."""
    try:
        with path.open("rb") as file:  # given a name, Pillow maps a plain TIFF, and garbles a turned one
            with quietly():  # about its size, where MAX_PIXELS rules
                image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise DiffdetError(f"{path} has over {MAX_PIXELS:,} pixels; save it as a tiled TIFF") from None
    except Image.UnidentifiedImageError:
        raise DiffdetError(f"{path} is not a readable image; use one of {', '.join(_FORMATS)}, JPEG 2000") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DiffdetError(f"cannot read the image {path} ({first_line(error)}); replace it") from error


def is_plain_tiff(path: Path, tags: tiff.Tags) -> bool:
    """Whether Pillow gets all that there is in a TIFF. It would drop the low bytes of 16-bit colour."""
    if tags.bits > 8 or not tags.unsigned or 0 in tags.extra_samples or tags.for_gdal or tags.pixels > _MAX_PLAIN_TIFF:
        return False
    try:
        with _opened(path):
            return True
    except DiffdetError:
        return False


def _deep_samples(path: Path, image: Image.Image) -> np.ndarray:
    """A 16-bit PNG as (h, w, 1, 3 or 4), upright."""
    if image.mode.startswith("I"):
        grey = np.asarray(ImageOps.exif_transpose(image), np.uint16)[..., None]
        return np.ma.masked_equal(grey, image.info["transparency"]) if "transparency" in image.info else grey
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR  # these also apply the EXIF rotation
    bgr = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if bgr is None:
        raise ValueError("its pixels cannot be decoded")
    if not image.has_transparency_data:
        return bgr[..., ::-1]
    return np.dstack([bgr[..., ::-1], np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3]])


class Picture(Scene):
    def __init__(self, path: Path, read_options: ReadOptions) -> None:
        self.path, self._reading = path, read_options
        with _opened(path) as image:
            # Not `image.getexif`: on a PNG that decodes the pixels. Pillow gives a TIFF's size already turned.
            self.orientation = Orientation.of(Image.Image.getexif(image).get(_ORIENTATION))
            size = image.height, image.width
            self.shape = (*size, 3) if image.format == "TIFF" else self.orientation.seen_shape(*size)
            self._deep = image.format == "PNG" and any(";16" in str(tile[3]) for tile in image.tile)  # type: ignore[attr-defined]
            if image.format in ("PNG", "WEBP") and getattr(image, "is_animated", False):
                raise DiffdetError(f"{path} is an animation; save each frame as a file, or all as a video")

    @property
    def levels(self) -> Levels | None:
        return getattr(self._pixels, "levels", None) if self._deep or self._reading != ReadOptions() else None

    @functools.cached_property
    def _pixels(self) -> np.ndarray:
        with _opened(self.path) as image:
            image.load()
            if self._deep:  # Pillow would keep only the high byte of each colour
                samples = _deep_samples(self.path, image)
            else:
                ImageOps.exif_transpose(image, in_place=True)
                mode = "RGBA" if image.has_transparency_data else "RGB"
                samples = np.asarray(image if image.mode == mode else image.convert(mode))
        if samples.shape[2] == 4 and 4 not in (self._reading.bands or ()):  # a band that is asked for is data
            samples = np.ma.array(samples, mask=np.broadcast_to(samples[..., 3:] == 0, samples.shape))
        elif samples.dtype == np.uint8 and self._reading == ReadOptions():
            return samples
        return convert(samples, self._reading, self.path)

    def __getitem__(self, window: Window) -> np.ndarray:
        return self._pixels[window]

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        return self._pixels
