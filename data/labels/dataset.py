"""Reads a dataset in any format, and checks its images and labels before any long work."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ...errors import DiffdetError
from . import coco, cvat, folders, yolo_dataset
from .layout import SPLITS, DatasetRequest
from .sample import Sample

__all__ = ["SPLITS", "read_dataset"]


class DatasetReader(Protocol):
    """A module that reads one kind of dataset."""

    def can_read(self, path: Path) -> bool: ...

    def read(self, path: Path, request: DatasetRequest) -> list[Sample]: ...


_READERS: tuple[DatasetReader, ...] = (folders, yolo_dataset, coco, cvat)


def read_dataset(
    path: Path, splits: Sequence[str] = SPLITS["val"], images: Path | None = None, strict: bool = False
) -> list[Sample]:
    """Read a dataset's labels, and check them against its images.

    Args:
        path: a folder, or a YOLO YAML, COCO JSON or CVAT XML file.
        splits: names of splits in order of preference. The first that the dataset has is read.
        images: the folder of images, if they are not where the format keeps them.
        strict: refuse a dataset that has no splits. Otherwise all of it is read.

    Returns:
        One sample for each image.

    Raises:
        DiffdetError: the format is unknown, the split is missing, or a label is malformed or does not fit its image.
    """
    for given in (path, images):
        if given is not None and not given.exists():
            raise DiffdetError(f"{given} does not exist; check the path")
    for reader in _READERS:
        if reader.can_read(path):
            return reader.read(path, DatasetRequest(splits, images, strict))
    raise DiffdetError(
        f"{path} is not a dataset; name a folder of images and labels, or a YOLO YAML, COCO JSON or CVAT XML file"
    )
