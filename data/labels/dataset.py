"""Reads a dataset in any format, and checks its images and labels before any long work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ...errors import DiffdetError
from . import coco, cvat, description, folders
from .layout import SPLITS, Request
from .sample import Sample

__all__ = ["SPLITS", "read_dataset"]


class DatasetReader(Protocol):
    def owns(self, path: Path) -> bool: ...

    def read(self, path: Path, request: Request) -> list[Sample]: ...


_READERS: tuple[DatasetReader, ...] = (folders, description, coco, cvat)


def read_dataset(
    path: Path, splits: Sequence[str] = SPLITS["val"], images: Path | None = None, strict: bool = False
) -> list[Sample]:
    """A folder, or a YOLO YAML, COCO JSON or CVAT XML file. One with splits gives the first of `splits` that it has.

    With `strict`, a folder without such a split is refused, and not taken whole.
    """
    for given in filter(None, (path, images)):
        if not given.exists():
            raise DiffdetError(f"{given} does not exist; check the path")
    for reader in _READERS:
        if reader.owns(path):
            return reader.read(path, Request(splits, images, strict))
    raise DiffdetError(
        f"{path} is not a dataset; name a folder of images and labels, or a YOLO YAML, COCO JSON or CVAT XML file"
    )
