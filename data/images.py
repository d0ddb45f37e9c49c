"""Opening any image file or array as 8-bit RGB, and resizing it."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..errors import DiffdetError, require
from ..geometry.resize import Resize
from .levels import Reading, convert
from .pictures import Picture, is_plain_tiff
from .scenes import Scene

_TIFF, _JPEG_2000 = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), b"\0\0\0\x0cjP"
_MAX_BANDS = 16  # an array with more is probably channels-first
_USUAL = Reading()


def open_image(path: Path, reading: Reading = _USUAL) -> Scene:
    """Check a file's header. Its content decides how it is read, not its name."""
    try:
        with path.open("rb") as file:
            start = file.read(8)
    except FileNotFoundError:
        raise DiffdetError(f"{path} does not exist; check the path") from None
    except OSError as error:
        raise DiffdetError(f"cannot read the image {path} ({error.strerror}); check the path") from error
    if not start:
        raise DiffdetError(f"{path} is empty; replace it")
    if start.startswith(_JPEG_2000) or (start.startswith(_TIFF) and not is_plain_tiff(path)):
        require(f"reading {path}, which is no plain 8-bit picture,", "geo")
        from .rasters import Raster

        return Raster(path, reading)
    return Picture(path, reading)


def read_image(path: Path, reading: Reading = _USUAL) -> np.ndarray:
    """A whole image file, upright, as (h, w, 3)."""
    return np.asarray(open_image(path, reading))


def as_rgb(array: np.ndarray, reading: Reading = _USUAL) -> np.ndarray:
    """A caller's array, (h, w) or (h, w, bands)."""
    if array.dtype == np.uint8 and array.shape[2:] == (3,) and array.size and reading == _USUAL:
        return np.ma.filled(array, 0)
    channels_first = array.ndim == 3 and array.shape[2] > _MAX_BANDS and not reading.bands
    if array.dtype.kind not in "uifc" or array.ndim not in (2, 3) or not array.size or channels_first:
        raise DiffdetError(f"an image must be numbers shaped (h, w) or (h, w, bands), not {array.dtype} {array.shape}")
    return convert(array, reading, "the array")


def is_blank(image: np.ndarray) -> bool:
    """Whether it is all of one colour. Most images are told by their first row."""
    return bool((image[0] == image[0, 0]).all() and (image == image[0]).all())


def resize(image: np.ndarray, rule: Resize) -> np.ndarray:
    """Scale an RGB image by the rule, with the library that the model was trained with."""
    height, width = rule.scaled(image.shape)
    if (height, width) != image.shape[:2]:
        if rule.antialias:
            image = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
        else:
            image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    if rule.square:
        image = np.pad(image, ((0, rule.long_side - height), (0, rule.long_side - width), (0, 0)))
    return image
