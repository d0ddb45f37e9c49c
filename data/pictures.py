"""Read ordinary image files with Pillow, which decodes them whole."""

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
from .signatures import VIDEO, recognise_format

_FORMATS = ("BMP", "JPEG", "PNG", "TIFF", "WEBP")
_ORIENTATION_TAG = 274
_MAX_PLAIN_TIFF_PIXELS = 50_000_000  # a larger one is better read by window


def _unknown_format_error(path: Path) -> DiffdetError:
    description, readable = recognise_format(path), "BMP, JPEG, JPEG 2000, PNG, TIFF or WebP"
    if description == VIDEO:
        return DiffdetError(
            f"{path} is a video, not an image; for 'diffdet detect', give it a video's suffix, such as .mp4; "
            "in Python, open it with diffdet.Video"
        )
    if description:
        return DiffdetError(f"{path} is {description}, which diffdet does not read; convert it to {readable}")
    return DiffdetError(f"{path} is not an image in a format that diffdet reads; use {readable}")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open an image and check its header. Failures while decoding it are reported too."""
    try:
        with path.open("rb") as file:  # given a name, Pillow memory-maps a plain TIFF and garbles a rotated one
            with quietly():  # Pillow warns about large images, but MAX_PIXELS is the limit here
                image = Image.open(file, formats=_FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise DiffdetError(f"{path} has over {MAX_PIXELS:,} pixels; save it as a tiled TIFF") from None
    except Image.UnidentifiedImageError:
        raise _unknown_format_error(path) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DiffdetError(f"cannot read the image {path} ({first_line(error)}); replace it") from error


def is_plain_tiff(path: Path, tags: tiff.Tags) -> bool:
    """Return whether Pillow reads all that is in this TIFF. It would drop the low bytes of 16-bit colour, for one."""
    if (
        tags.bits > 8
        or not tags.unsigned
        or 0 in tags.extra_samples
        or tags.for_gdal
        or tags.pixels > _MAX_PLAIN_TIFF_PIXELS
    ):
        return False
    try:
        with _opened(path):
            return True
    except DiffdetError:
        return False


def _read_16_bit_png(path: Path, image: Image.Image) -> np.ndarray:
    """Return the upright samples of a 16-bit PNG, shaped (h, w, 1, 3 or 4)."""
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
    """An image file that Pillow reads. The header is read at once, and the pixels when they are first needed."""

    def __init__(self, path: Path, read_options: ReadOptions) -> None:
        self.path, self._read_options = path, read_options
        with _opened(path) as image:
            # Not `image.getexif`, which decodes a PNG's pixels. Pillow gives a TIFF's size already rotated.
            self.orientation = Orientation.of(Image.Image.getexif(image).get(_ORIENTATION_TAG))
            size = image.height, image.width
            self.shape = (*size, 3) if image.format == "TIFF" else self.orientation.upright_shape(*size)
            self._is_16_bit = image.format == "PNG" and any(";16" in str(tile[3]) for tile in image.tile)  # type: ignore[attr-defined]
            if image.format in ("PNG", "WEBP") and getattr(image, "is_animated", False):
                raise DiffdetError(f"{path} is an animation; save each frame as a file, or all as a video")

    @property
    def levels(self) -> Levels | None:
        return getattr(self._pixels, "levels", None) if self._is_16_bit or self._read_options != ReadOptions() else None

    @functools.cached_property
    def _pixels(self) -> np.ndarray:
        with _opened(self.path) as image:
            image.load()
            if self._is_16_bit:  # Pillow would keep only the high byte of each colour
                samples = _read_16_bit_png(self.path, image)
            else:
                ImageOps.exif_transpose(image, in_place=True)
                mode = "RGBA" if image.has_transparency_data else "RGB"
                samples = np.asarray(image if image.mode == mode else image.convert(mode))
        if samples.shape[2] == 4 and 4 not in (self._read_options.bands or ()):  # band 4 is alpha unless it was chosen
            samples = np.ma.array(samples, mask=np.broadcast_to(samples[..., 3:] == 0, samples.shape))
        elif samples.dtype == np.uint8 and self._read_options == ReadOptions():
            return samples
        return convert(samples, self._read_options, self.path)

    def __getitem__(self, window: Window) -> np.ndarray:
        return self._pixels[window]

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        return self._pixels
