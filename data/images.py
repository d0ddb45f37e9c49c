"""Finding, reading and resizing images."""

import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from ..errors import DiffdetError, first_line
from ..geometry.resize import Resize

SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
MAX_PIXELS = 150_000_000

_FORMATS = ("BMP", "JPEG", "PNG", "TIFF", "WEBP")
_WARNING_FILTERS = threading.Lock()  # they belong to the process


def list_images(folder: Path) -> list[Path]:
    """The images directly inside `folder`, by name, without hidden files."""
    return sorted(p for p in folder.iterdir() if p.suffix.lower() in SUFFIXES and not p.name.startswith("."))


def expand_sources(sources: Sequence[Path]) -> list[Path]:
    """The files that files and folders stand for, each once."""
    found: dict[str, Path] = {}
    for source in sources:
        if not source.exists():
            raise DiffdetError(f"{source} does not exist; check the path")
        paths = list_images(source) if source.is_dir() else [source]
        if not paths:
            raise DiffdetError(f"{source} holds no images; name a folder of {' '.join(SUFFIXES)} files")
        found.update({os.path.abspath(path): path for path in paths})  # noqa: PTH100  links keep their own names
    return list(found.values())


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image and check its header. Failures while decoding it are reported too."""
    try:
        with _WARNING_FILTERS, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS rules
            image = Image.open(path, formats=_FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode.startswith(("I", "F")):
                raise DiffdetError(f"{path} has more than 8 bits per sample; scale it to 8 bits first")
            yield image
    except FileNotFoundError:
        raise DiffdetError(f"{path} does not exist; check the path") from None
    except Image.DecompressionBombError:
        raise DiffdetError(f"{path} has over {MAX_PIXELS:,} pixels; cut it into smaller images") from None
    except Image.UnidentifiedImageError:
        raise DiffdetError(f"{path} is not a readable image; use one of {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DiffdetError(f"cannot read the image {path} ({first_line(error)}); replace it") from error


def read_image(path: Path) -> np.ndarray:
    """An image file as upright 8-bit RGB, (h, w, 3)."""
    with open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def as_rgb(array: np.ndarray) -> np.ndarray:
    """Check a caller's array, (h, w, 3) or grey (h, w), and return it as RGB."""
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,)) or not array.size:
        raise DiffdetError(f"an image must be uint8, (h, w, 3) or (h, w), not {array.dtype} {array.shape}")
    return array if array.ndim == 3 else cv2.cvtColor(array, cv2.COLOR_GRAY2RGB)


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
