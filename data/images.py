"""Open any image file or array as 8-bit RGB, and resize it."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..errors import DiffdetError, require
from ..geometry.resize import Resize
from . import tiff
from .files import read_bytes
from .levels import ReadOptions, convert, with_levels
from .pictures import Picture, is_plain_tiff
from .scenes import Scene
from .sidecars import mask_file, metadata_file

_JPEG_2000_SIGNATURE = b"\0\0\0\x0cjP"
_MAX_BANDS = 16  # an array with more may be channels-first
_DEFAULT_OPTIONS = ReadOptions()


def open_image(path: Path, read_options: ReadOptions = _DEFAULT_OPTIONS) -> Scene:
    """Check a file's header and return it as a `Scene`. The decoder is chosen by the content, not by the suffix."""
    try:
        with path.open("rb") as file:
            header = file.read(8)
    except FileNotFoundError:
        raise DiffdetError(f"{path} does not exist; check the path") from None
    except OSError as error:
        raise DiffdetError(f"cannot read the image {path} ({error.strerror}); check the path") from error
    if not header:
        raise DiffdetError(f"{path} is empty; replace it")
    if header.startswith(tiff.SIGNATURES):
        tags = tiff.read_tags(path)
        if is_plain_tiff(path, tags) and not _masked_by_sidecar(path):
            return Picture(path, read_options)
    elif header.startswith(_JPEG_2000_SIGNATURE):
        tags = tiff.Tags()
    else:
        return Picture(path, read_options)
    require(f"reading {path}, which is not a plain 8-bit image,", "geo")
    from .rasters import Raster

    return Raster(path, read_options, tags)


def _masked_by_sidecar(path: Path) -> bool:
    metadata = metadata_file(path)
    return bool(mask_file(path) or (metadata and b"<NoDataValue" in read_bytes(metadata)))


def read_whole(scene: Scene) -> np.ndarray:
    """Read all of a scene into an array (h, w, 3), which keeps the scene's `levels`."""
    return with_levels(np.asarray(scene), scene.levels)


def read_image(path: Path, read_options: ReadOptions = _DEFAULT_OPTIONS) -> np.ndarray:
    """Read a whole image file as upright 8-bit RGB (h, w, 3)."""
    return read_whole(open_image(path, read_options))


def as_rgb(array: np.ndarray, read_options: ReadOptions = _DEFAULT_OPTIONS) -> np.ndarray:
    """Convert a caller's array, (h, w) or (h, w, bands), to 8-bit RGB (h, w, 3)."""
    if array.dtype == np.uint8 and array.shape[2:] == (3,) and array.size and read_options == _DEFAULT_OPTIONS:
        return np.ma.filled(array, 0)
    if array.dtype.kind not in "uifc" or array.ndim not in (2, 3) or not array.size:
        raise DiffdetError(f"an image must be numbers shaped (h, w) or (h, w, bands), not {array.dtype} {array.shape}")
    if _may_be_channels_first(array.shape, read_options):
        raise DiffdetError(
            f"an image must be shaped (h, w) or (h, w, bands), and {array.shape} may have its bands first; "
            "move the bands to the last axis, and if there are many, pass only the one or three to use"
        )
    return convert(array, read_options, "the array")


def _may_be_channels_first(shape: tuple[int, ...], read_options: ReadOptions) -> bool:
    """Return whether an array has so many bands that it may really be shaped (bands, h, w).

    A hyperspectral cube has many bands too, but the caller chooses among them, and its first axis is not its shortest.
    """
    if len(shape) == 2 or shape[2] <= _MAX_BANDS:
        return False
    return not read_options.bands or shape[0] <= _MAX_BANDS or shape[0] < min(shape[1:])


def is_blank(image: np.ndarray) -> bool:
    """Return whether the image has only one colour. The first row is checked first, as it settles most images."""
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
