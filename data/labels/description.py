"""A YOLO dataset's YAML file, which names its classes and the images of each split."""

from collections.abc import Sequence
from pathlib import Path

from ...errors import DiffdetError
from ..files import read_text
from ..sources import IMAGES, absolute, listing
from .layout import Request, label_folder_of, tree
from .pairing import ImageIndex, is_companion, label_files, read_pairs, refuse_orphans
from .sample import Sample
from .yolo import YAML, Yolo, read_legend, read_settings


def owns(path: Path) -> bool:
    return path.suffix.lower() in YAML and path.is_file()


def _locate(source: Path, entry: str, homes: Sequence[Path]) -> Path:
    """Roboflow starts each entry with a needless "../", and CVAT with "data/"."""
    entry = entry.replace("\\", "/")
    for form in (entry, entry.removeprefix("../"), entry.removeprefix("data/")):
        for home in homes:
            if (home / form).exists():
                return absolute(home / form)
    raise DiffdetError(f"{source} names {entry}, which does not exist in {source.parent}; correct it")


def _images(place: Path, homes: Sequence[Path]) -> list[Path]:
    """Those that an entry stands for: a folder with its subfolders, one image, or a text file that lists images."""
    if place.is_dir():
        return [image for folder in tree(place) for image in listing(folder)]
    if place.suffix.lower() in IMAGES:
        return [place]
    lines = [line.strip() for line in read_text(place).splitlines()]
    return [_locate(place, line, [place.parent, *homes]) for line in lines if line and not line.startswith("#")]


def _pair(images: Sequence[Path], places: Sequence[Path]) -> dict[Path, list[Path]]:
    """Label files are held against all images of their folder, since a list may share a folder with other splits."""
    found: dict[Path, list[Path]] = {}
    searched, entries = set(), set(places)
    for folder in dict.fromkeys(image.parent for image in images):
        index = ImageIndex({image: Path(image.name) for image in listing(folder)})
        for labels in filter(None, (folder, label_folder_of(folder))):
            paired, orphans = index.pair([path for path in label_files(labels) if path not in entries], labels)
            refuse_orphans(orphans)
            searched.add(labels)
            for image, paths in paired.items():
                found.setdefault(image, []).extend(paths)
    for twin in filter(None, (label_folder_of(place) for place in places if place.is_dir())):
        left_out = [path for folder in tree(twin) if folder not in searched for path in label_files(folder)]
        refuse_orphans([path for path in left_out if not is_companion(path)])

    pairs = {}
    for image in images:
        paths = found.get(image, [])
        # The YAML file describes the text files, not the labelling tool's own that they were exported from.
        pairs[image] = [path for path in paths if path.suffix.lower() == ".txt"] or paths
    return pairs


def read(path: Path, request: Request) -> list[Sample]:
    if request.images:
        raise DiffdetError(f"{path} names its own images; leave out --images, or give the labels' folder")
    settings, legend = read_settings(path), read_legend(path)
    split = request.choose(path, settings)
    if split is None:
        raise request.no_split(path)
    entries = settings[split] if isinstance(settings[split], list) else [settings[split]]
    root = settings.get("path", "")
    if not all(isinstance(value, str) for value in (root, *entries)):
        raise DiffdetError(f"in {path}, path must be one path and {split} one or a list of them; correct it")
    homes = [path.parent / root, path.parent]  # `path:` often names a place on its author's machine
    places = [_locate(path, entry, homes) for entry in dict.fromkeys(entries)]
    images = list(dict.fromkeys(image for place in places for image in _images(place, homes)))
    if not images:
        raise DiffdetError(f"the split {split!r} of {path} holds no images; correct it")
    return read_pairs(_pair(images, places), Yolo(path.parent, legend))
