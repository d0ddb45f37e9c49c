"""Where datasets keep things: splits, and the folders of images and of labels."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ...errors import DiffdetError
from ..sources import absolute
from . import dota

SPLITS = {"val": ("val", "valid", "validation", "test"), "train": ("train", "trainval")}
"""The names tried, in order, when a dataset has splits and none is asked for."""

SPLIT_NAMES = frozenset(name for names in SPLITS.values() for name in names)
IMAGE_FOLDERS = ("images", "jpegimages", "allimages")
LABEL_FOLDERS = (*dota.FOLDERS, "labelxml", "annotations", "labels")


@dataclass(frozen=True)
class Request:
    """The part of a dataset that is wanted."""

    splits: Sequence[str]  # the first of these that it has
    images: Path | None = None  # their folder, if the user named it
    strict: bool = False  # a dataset without splits is refused, and not taken whole

    def choose(self, dataset: Path, present: Iterable[str]) -> str | None:
        """The wanted split among the names `present`, or None if the dataset is to be taken whole."""
        names = {name.lower(): name for name in present}
        for split in self.splits:
            if split.lower() in names:
                return names[split.lower()]
        if self.strict or names.keys() & SPLIT_NAMES:
            raise self.no_split(dataset)
        return None

    def no_split(self, dataset: Path) -> DiffdetError:
        return DiffdetError(
            f"{dataset} has no split {self.splits[0]!r}; choose another --split, or name the split's own folder"
        )

    def named_for_split(self, paths: Sequence[Path]) -> list[Path]:
        """Those with the wanted split as a word of their name, as instances_val2017.json has."""
        for split in self.splits:
            word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
            named = [path for path in paths if word.search(path.stem.lower())]
            if named:
                return named
        return []


def subfolders(folder: Path) -> list[Path]:
    """Without hidden ones, and the one that macOS adds to a ZIP file."""
    return sorted(own for own in folder.iterdir() if not own.name.startswith((".", "__MACOSX")) and own.is_dir())


def tree(folder: Path) -> list[Path]:
    """A folder and all below it. Links are followed, but not in a circle."""
    found, seen = [folder], {folder.resolve()}
    for parent in found:
        for own in subfolders(parent):
            if own.resolve() not in seen:
                seen.add(own.resolve())
                found.append(own)
    return sorted(found)


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of these that `folder` has, in any letter case."""
    children = {own.name.lower(): own for own in subfolders(folder)}
    return next((children[name.lower()] for name in names if name.lower() in children), None)


def label_folder_of(images: Path) -> Path | None:
    """YOLO's rule: the last `images` in the path becomes `labels`. Roboflow's DOTA export has `labelTxt` there."""
    images = absolute(images)
    for part in (images, *images.parents):
        if part.name.lower() == "images":
            twin = subfolder(part.parent, "labels", *dota.FOLDERS)
            if twin and (twin / images.relative_to(part)).is_dir():
                return twin / images.relative_to(part)
            break
    return None


def find_listed(path: Path, names: Sequence[str], images: Path | None, split: str) -> list[Path]:
    """The images that the annotation file at `path` lists: in `images`, else near it."""
    if not names:
        raise DiffdetError(f"{path} lists no images; check that it is the annotation file")
    home = absolute(path).parent
    near = (f"images/{split}", split, "", "images", "JPEGImages", "data")
    folders = [images] if images else [root / name for root in (home, home.parent) for name in near]
    # Some tools write the path that an image had on their machine.
    for forms in (names, [PurePosixPath(name).name for name in names]):
        folder = next((folder for folder in folders if (folder / forms[0]).is_file()), None)
        if folder:
            name, count = Counter(forms).most_common(1)[0]
            if count > 1:
                raise DiffdetError(f"{path} lists {name} twice; give each image one entry")
            return [folder / name for name in forms]
    where = f"in {images}" if images else "near it"
    raise DiffdetError(f"{path} lists {names[0]}, which is not {where}; name the images' folder with --images")
