"""Reads a YOLO dataset from its YAML file, which names its classes and the images of each split."""

from collections.abc import Sequence
from pathlib import Path

from ...errors import DiffdetError
from ..sources import IMAGE_SUFFIXES, absolute, list_files
from .layout import DatasetRequest, folder_tree, yolo_label_folder
from .pairing import ImageIndex, is_companion, label_files, read_pairs, refuse_orphans
from .sample import Sample
from .text import read_lines
from .yolo import YAML, YoloReader, read_schema, read_settings


def can_read(path: Path) -> bool:
    return path.suffix.lower() in YAML and path.is_file()


def _resolve(source: Path, entry: str, roots: Sequence[Path]) -> Path:
    """Return the path of an `entry` in the file `source`, from the first of `roots` in which it exists.

    Roboflow starts each entry with a needless "../", and CVAT with "data/".
    """
    entry = entry.replace("\\", "/")
    for candidate in (entry, entry.removeprefix("../"), entry.removeprefix("data/")):
        for root in roots:
            if (root / candidate).exists():
                return absolute(root / candidate)
    raise DiffdetError(f"{source} names {entry}, which does not exist in {source.parent}; correct it")


def _images_of(entry: Path, roots: Sequence[Path]) -> list[Path]:
    """Return the images of a YAML entry: a folder with its subfolders, one image, or a text file that lists images."""
    if entry.is_dir():
        return [image for folder in folder_tree(entry) for image in list_files(folder)]
    if entry.suffix.lower() in IMAGE_SUFFIXES:
        return [entry]
    return [_resolve(entry, line, [entry.parent, *roots]) for line in read_lines(entry)]


def _pair_label_files(images: Sequence[Path], entries: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the label files of each image that the YAML `entries` gave, and refuse label files without an image.

    A label file may belong to any image of its folder, since a list of images can share a folder with other splits.
    """
    labels_by_image: dict[Path, list[Path]] = {}
    searched = set()
    entry_paths = set(entries)  # a list of images is a text file too
    for folder in dict.fromkeys(image.parent for image in images):
        index = ImageIndex({image: Path(image.name) for image in list_files(folder)})
        for label_folder in filter(None, (folder, yolo_label_folder(folder))):
            files = [path for path in label_files(label_folder) if path not in entry_paths]
            paired, orphans = index.pair(files, label_folder)
            refuse_orphans(orphans)
            searched.add(label_folder)
            for image, paths in paired.items():
                labels_by_image.setdefault(image, []).extend(paths)

    # A folder of labels may have a subfolder for which there is no folder of images.
    for label_folder in filter(None, (yolo_label_folder(entry) for entry in entries if entry.is_dir())):
        for folder in folder_tree(label_folder):
            if folder not in searched:
                refuse_orphans([path for path in label_files(folder) if not is_companion(path)])

    pairs = {}
    for image in images:
        paths = labels_by_image.get(image, [])
        # The YAML file describes the text files, not the labelling tool's files that they were exported from.
        pairs[image] = [path for path in paths if path.suffix.lower() == ".txt"] or paths
    return pairs


def read(path: Path, request: DatasetRequest) -> list[Sample]:
    if request.images:
        raise DiffdetError(f"{path} names its own images; leave out --images, or give the labels' folder")
    settings, schema = read_settings(path), read_schema(path)
    split = request.choose(path, settings)
    if split is None:
        raise request.no_split(path)
    entries = settings[split] if isinstance(settings[split], list) else [settings[split]]
    root = settings.get("path", "")
    if not all(isinstance(value, str) for value in (root, *entries)):
        raise DiffdetError(f"in {path}, path must be one path and {split} one or a list of them; correct it")
    roots = [path.parent / root, path.parent]  # `path:` often names a folder on its author's machine
    entry_paths = [_resolve(path, entry, roots) for entry in dict.fromkeys(entries)]
    images = list(dict.fromkeys(image for entry in entry_paths for image in _images_of(entry, roots)))
    if not images:
        raise DiffdetError(f"the split {split!r} of {path} holds no images; correct it")
    return read_pairs(_pair_label_files(images, entry_paths), YoloReader(path.parent, schema))
