"""Open a file with GDAL in such a way that it cannot lead to any other file or address.

GDAL opens a mask, an overview or an `.aux` file with any driver, and a VRT among them can name anything. So
sidecars are shown to it only while metadata is read, and pixels and masks come from one file at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

from ..errors import DiffdetError, first_line, quietly
from .sidecars import erdas_files

ERRORS = (RasterioError, CPLE_BaseError)
_DRIVERS = ["GTiff", "JP2OpenJPEG", "JPEG", "PNG", "BMP", "WEBP"]
_ERDAS_TAG = b"EHFA_HEADER_TAG"


@contextmanager
def _opened(path: Path, with_sidecars: bool, raw: bool) -> Iterator[DatasetReader]:
    name = str(path.absolute())
    try:
        name.encode()
    except UnicodeEncodeError:
        raise DiffdetError(f"GDAL cannot open {path}, whose name is not UTF-8; rename it") from None
    try:
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="FALSE" if with_sidecars else "EMPTY_DIR"):
            with quietly():  # rasterio warns about a missing georeference
                source = rasterio._path._UnparsedPath(f"GTIFF_RAW:{name}" if raw else name)
                dataset = DatasetReader(source, driver=_DRIVERS)
            with dataset:
                yield dataset
    except (*ERRORS, UnicodeDecodeError) as error:
        cause = first_line(error.__cause__ or error)
        raise DiffdetError(
            f"cannot read the image {path}, which is damaged or cut short ({cause}); replace it"
        ) from error


@contextmanager
def open_metadata(path: Path, raw: bool = False) -> Iterator[DatasetReader]:
    """Open a file with its sidecars. Do not ask this dataset for pixels, masks, overviews or its list of files."""
    for sidecar in erdas_files(path):
        with sidecar.open("rb") as file:
            start = file.read(len(_ERDAS_TAG) + 1).upper()
        # GDAL checks only the tag. The zero after it ends the text in which other drivers seek a signature.
        if start.startswith(_ERDAS_TAG) and not start.endswith(b"\0"):
            raise DiffdetError(f"{sidecar} is not the ERDAS file that it claims to be; remove it")
    with _opened(path, with_sidecars=True, raw=raw) as dataset:
        yield dataset


@contextmanager
def open_pixels(path: Path, raw: bool = False) -> Iterator[DatasetReader]:
    """Open a file without its sidecars. With `raw`, a TIFF's CMYK or Lab colours are not converted.

    Open it anew for each read: closing it empties GDAL's block cache, which would otherwise grow with the scene.
    """
    with _opened(path, with_sidecars=False, raw=raw) as dataset:
        if dataset.get_tag_item("OVERVIEW_FILE", "OVERVIEWS") is not None:
            raise DiffdetError(f"{path} names another file as its overview; save it again without that tag")
        yield dataset
