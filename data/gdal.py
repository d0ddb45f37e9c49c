"""Opening a file with GDAL so that it leads to no other file or address.

GDAL opens a mask, an overview or an `.aux` file with any driver, and a VRT among them can name anything. So
sidecars are shown to it only while metadata is read, and pixels and masks come from one file at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from ..errors import DiffdetError, first_line, quietly
from .sidecars import erdas_files

ERRORS = (RasterioError, CPLE_BaseError)
_DRIVERS = ["GTiff", "JP2OpenJPEG", "JPEG", "PNG", "BMP", "WEBP"]
_ERDAS = b"EHFA_HEADER_TAG"


@contextmanager
def _opened(path: Path, siblings: bool, raw: bool) -> Iterator[Any]:
    name = str(path.absolute())
    try:
        name.encode()
    except UnicodeEncodeError:
        raise DiffdetError(f"GDAL cannot open {path}, whose name is not UTF-8; rename it") from None
    try:
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="FALSE" if siblings else "EMPTY_DIR"):
            with quietly():  # about a missing georeference
                source = rasterio._path._UnparsedPath(f"GTIFF_RAW:{name}" if raw else name)
                dataset = rasterio.io.DatasetReader(source, driver=_DRIVERS)
            with dataset:
                yield dataset
    except (*ERRORS, UnicodeDecodeError) as error:
        cause = first_line(error.__cause__ or error)
        raise DiffdetError(
            f"cannot read the image {path}, which is damaged or cut short ({cause}); replace it"
        ) from error


@contextmanager
def open_metadata(path: Path, raw: bool = False) -> Iterator[Any]:
    """The dataset with its sidecars. Ask it for no pixels, masks, overviews or list of files."""
    for sidecar in erdas_files(path):
        with sidecar.open("rb") as file:
            start = file.read(len(_ERDAS) + 1).upper()
        # GDAL checks only the tag. The zero after it ends the text in which other drivers look for their own.
        if start.startswith(_ERDAS) and not start.endswith(b"\0"):
            raise DiffdetError(f"{sidecar} is not the ERDAS file that it claims to be; remove it")
    with _opened(path, siblings=True, raw=raw) as dataset:
        yield dataset


@contextmanager
def open_pixels(path: Path, raw: bool = False) -> Iterator[Any]:
    """The file alone. If `raw`, a TIFF's inks or Lab colours are not converted.

    Open it for each read: closing it empties GDAL's block cache, which would grow with the scene.
    """
    with _opened(path, siblings=False, raw=raw) as dataset:
        if dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS") is not None:
            raise DiffdetError(f"{path} names another file as its overview; save it again without that tag")
        yield dataset
