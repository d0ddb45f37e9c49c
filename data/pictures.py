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
from .levels import Reading, convert
from .scenes import MAX_PIXELS, Scene

_FORMATS = ("BMP", "JPEG", "PNG", "TIFF", "WEBP")
_ORIENTATION, _BITS, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 274, 258, 338, 339
_GEOTIFF_TAGS = {33550, 33922, 34264, 34735, 42113}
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


def is_plain_tiff(path: Path) -> bool:
    """Whether Pillow gets all that there is in a TIFF. It would drop the low bytes of 16-bit colour."""
    try:
        with _opened(path) as image:
            tags, pixels = image.tag_v2, image.width * image.height  # type: ignore[attr-defined]
            shallow = max(tags.get(_BITS, [1])) <= 8 and max(tags.get(_SAMPLE_FORMAT, [1])) == 1
            colours = 0 not in tags.get(_EXTRA_SAMPLES, ())
            return shallow and colours and pixels <= _MAX_PLAIN_TIFF and not _GEOTIFF_TAGS & set(tags)
    except DiffdetError:
        return False


class Picture(Scene):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._reading = path, reading
        with _opened(path) as image:
            # Not `image.getexif`: on a PNG that decodes the pixels. Pillow gives a TIFF's size already turned.
            turned = image.format != "TIFF" and Image.Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8)
            self.shape = (image.width, image.height, 3) if turned else (image.height, image.width, 3)

    @functools.cached_property
    def _pixels(self) -> np.ndarray:
        with _opened(self.path) as image:
            deep_png = image.format == "PNG" and ";16" in str(image.tile[0][3])  # type: ignore[attr-defined]
            image.load()
            alpha = image.has_transparency_data
            if deep_png:  # Pillow would keep only the high byte of each colour
                flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR  # these also apply the EXIF rotation
                if (bgr := cv2.imdecode(np.fromfile(self.path, np.uint8), flags)) is None:
                    raise ValueError("its pixels cannot be decoded")
                samples = bgr[..., ::-1]
                if alpha:
                    samples = np.dstack([samples, np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3]])
            else:
                ImageOps.exif_transpose(image, in_place=True)
                mode = "RGBA" if alpha else "RGB"
                samples = np.asarray(image if image.mode == mode else image.convert(mode))
        if samples.shape[2] == 4:
            samples = np.ma.array(samples, mask=np.broadcast_to(samples[..., 3:] == 0, samples.shape))
        elif samples.dtype == np.uint8 and self._reading == Reading():
            return samples
        return convert(samples, self._reading, self.path)

    def __getitem__(self, window: Window) -> np.ndarray:
        return self._pixels[window]

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        return self._pixels
