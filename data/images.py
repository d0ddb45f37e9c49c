"""Opening any image file or array as 8-bit RGB, and resizing it."""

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

_JPEG_2000 = b"\0\0\0\x0cjP"
_MAX_BANDS = 16  # an array with more may be channels-first
_USUAL = ReadOptions()


def open_image(path: Path, read_options: ReadOptions = _USUAL) -> Scene:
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
    if start.startswith(tiff.SIGNATURES):
        tags = tiff.read_tags(path)
        if is_plain_tiff(path, tags) and not _masked_by_sidecar(path):
            return Picture(path, read_options)
    elif start.startswith(_JPEG_2000):
        tags = tiff.Tags()
    else:
        return Picture(path, read_options)
    require(f"reading {path}, which is no plain 8-bit picture,", "geo")
    from .rasters import Raster

    return Raster(path, read_options, tags)


def _masked_by_sidecar(path: Path) -> bool:
    metadata = metadata_file(path)
    return bool(mask_file(path) or (metadata and b"<NoDataValue" in read_bytes(metadata)))


def read_whole(scene: Scene) -> np.ndarray:
    """All of a scene, as an array that keeps its `levels`."""
    return with_levels(np.asarray(scene), scene.levels)


def read_image(path: Path, read_options: ReadOptions = _USUAL) -> np.ndarray:
    """A whole image file, upright, as (h, w, 3)."""
    return read_whole(open_image(path, read_options))


def as_rgb(array: np.ndarray, read_options: ReadOptions = _USUAL) -> np.ndarray:
    """A caller's array, (h, w) or (h, w, bands)."""
    if array.dtype == np.uint8 and array.shape[2:] == (3,) and array.size and read_options == _USUAL:
        return np.ma.filled(array, 0)
    if array.dtype.kind not in "uifc" or array.ndim not in (2, 3) or not array.size:
        raise DiffdetError(f"an image must be numbers shaped (h, w) or (h, w, bands), not {array.dtype} {array.shape}")
    if _may_be_channels_first(array.shape, read_options):
        raise DiffdetError(
            f"an image must be shaped (h, w) or (h, w, bands), and {array.shape} may have its bands first; "
            "move them last, and of many pass only the one or three to use"
        )
    return convert(array, read_options, "the array")


def _may_be_channels_first(shape: tuple[int, ...], read_options: ReadOptions) -> bool:
    """A hyperspectral cube has many bands too, but they are chosen, and its first axis is not its shortest."""
    if len(shape) == 2 or shape[2] <= _MAX_BANDS:
        return False
    return not read_options.bands or shape[0] <= _MAX_BANDS or shape[0] < min(shape[1:])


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
