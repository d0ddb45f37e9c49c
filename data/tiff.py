"""Read the TIFF tags that say what a pixel means, for both Pillow and rasterio."""

import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from PIL.TiffImagePlugin import ImageFileDirectory_v2

from ..errors import DiffdetError, quietly

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE, CMYK, YCBCR, CIELAB = 0, 1, 2, 3, 5, 6, 8
PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA = 1, 2

_SUBFILE, _OLD_SUBFILE, _WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 254, 255, 256, 257, 258, 259, 262
_DESCRIPTION, _ORIENTATION, _SAMPLES, _INK_SET, _EXTRA_SAMPLES, _SAMPLE_FORMAT = 270, 274, 277, 332, 338, 339
_GDAL_TAGS = {33550, 33922, 34264, 34735, 42112, 42113, 50844}  # georeference, metadata, no-data value, RPC
_OVERVIEW, _MASK = 1, 4  # bits of the subfile type
_JPEG = (6, 7)
_MAX_DIRECTORIES = 100


class Tags(NamedTuple):
    """The tags of a TIFF's main image. The defaults stand for a file that is not a TIFF."""

    pixels: int = 0
    bits: int = 8
    photometric: int = BLACK_IS_ZERO
    orientation: int = 1
    unsigned: bool = True
    jpeg: bool = False
    extra_samples: tuple[int, ...] = ()
    """What each of the last bands is: 0 for data, or a kind of alpha."""
    for_gdal: bool = False
    """Whether it has a georeference, a no-data value or a mask, which Pillow would overlook."""


def _directories(file: BinaryIO) -> Iterator[Mapping[int, Any]]:
    """Yield the image file directories. Their values are read on demand, so the file must stay open."""
    header = file.read(16)
    is_bigtiff = header.startswith(SIGNATURES[2:])
    # Pillow recognises a BigTIFF only by its little-endian signature, so the byte order is passed separately.
    byte_order = header[:2]
    header = b"II+\0" + header[4:] if is_bigtiff else header[:8]
    offset = ImageFileDirectory_v2(header, byte_order).next
    seen: set[int] = set()
    while offset and offset not in seen and len(seen) < _MAX_DIRECTORIES:
        seen.add(offset)
        directory = ImageFileDirectory_v2(header, byte_order)
        file.seek(offset)
        directory.load(file)
        if _WIDTH not in directory:
            return
        yield directory
        offset = directory.next


def _is_page(directory: Mapping[int, Any]) -> bool:
    """Return whether a directory is a full image, rather than an overview or a mask."""
    return not directory.get(_SUBFILE, 0) & (_OVERVIEW | _MASK) and directory.get(_OLD_SUBFILE) != 2


def read_tags(path: Path) -> Tags:
    """Read a TIFF's tags. Refuse a stack of pages, and colours that neither decoder can show."""
    try:
        with path.open("rb") as file, quietly():  # Pillow warns about damage, which is reported as an error
            first, *others = _directories(file)
            tags = Tags(
                pixels=int(first[_WIDTH]) * int(first[_HEIGHT]),
                bits=int(max(first.get(_BITS, [1]))),
                photometric=int(first.get(_PHOTOMETRIC, BLACK_IS_ZERO)),
                orientation=int(first.get(_ORIENTATION, 1)),
                unsigned=set(first.get(_SAMPLE_FORMAT, [1])) == {1},
                jpeg=first.get(_COMPRESSION) in _JPEG,
                extra_samples=tuple(first.get(_EXTRA_SAMPLES, ())),
                for_gdal=bool(_GDAL_TAGS & set(first)) or any(other.get(_SUBFILE, 0) & _MASK for other in others),
            )
            # ImageJ writes only the first directory of a large stack.
            imagej = re.match(r"ImageJ=.*\nimages=(\d+)", str(first.get(_DESCRIPTION, "")))
            is_stack = any(map(_is_page, others)) or (imagej is not None and int(imagej[1]) > 1)
            four_inks = first.get(_INK_SET, 1) == 1 and first.get(_SAMPLES, 1) - len(tags.extra_samples) == 4
    except (KeyError, OSError, OverflowError, SyntaxError, TypeError, ValueError, struct.error) as error:
        raise DiffdetError(f"cannot read the image {path}, which is damaged or cut short; replace it") from error
    if is_stack:
        raise DiffdetError(f"{path} is a stack of several pages; save each as a file, or all as a video")
    if tags.photometric == CMYK:
        supported = four_inks and tags.unsigned
    elif tags.photometric in (YCBCR, CIELAB):
        supported = tags.bits == 8 or tags.jpeg
    else:
        supported = tags.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE)
    if not supported:
        raise DiffdetError(
            f"{path} has {tags.bits}-bit samples of photometric interpretation {tags.photometric}; "
            "save it as grey or RGB"
        )
    return tags
