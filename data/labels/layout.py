"""Finds a dataset's splits, and its folders of images and of labels."""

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
class DatasetRequest:
    """The part of a dataset that the caller wants."""

    splits: Sequence[str]  # in order of preference
    images: Path | None = None  # the folder of images, if the user named it
    strict: bool = False  # refuse a dataset without splits; otherwise all of it is read

    def choose(self, dataset: Path, present: Iterable[str]) -> str | None:
        """Return the requested split among the names `present`, or None if the whole dataset is to be read."""
        names = {name.lower(): name for name in present}
        for split in self.splits:
            if split.lower() in names:
                return names[split.lower()]
        if self.strict or names.keys() & SPLIT_NAMES:
            raise self.no_split(dataset)
        return None

    def no_split(self, dataset: Path) -> DiffdetError:
        """Return the error for a dataset that lacks the requested split."""
        return DiffdetError(
            f"{dataset} has no split {self.splits[0]!r}; choose another --split, or name the split's own folder"
        )

    def named_for_split(self, paths: Sequence[Path]) -> list[Path]:
        """Return the paths that have the requested split as a word of their name, as instances_val2017.json does."""
        for split in self.splits:
            word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
            named = [path for path in paths if word.search(path.stem.lower())]
            if named:
                return named
        return []


def subfolders(folder: Path) -> list[Path]:
    """Return a folder's subfolders, sorted, without hidden ones and the one that macOS adds to a ZIP file."""
    return sorted(
        child for child in folder.iterdir() if not child.name.startswith((".", "__MACOSX")) and child.is_dir()
    )


def folder_tree(folder: Path) -> list[Path]:
    """Return a folder and all folders below it, sorted. Links are followed, but no folder is visited twice."""
    folders, seen = [folder], {folder.resolve()}
    for parent in folders:  # the list grows as subfolders are found
        for child in subfolders(parent):
            if child.resolve() not in seen:
                seen.add(child.resolve())
                folders.append(child)
    return sorted(folders)


def subfolder(folder: Path, *names: str) -> Path | None:
    """Return the subfolder with the first of `names` that exists, in any letter case."""
    children = {child.name.lower(): child for child in subfolders(folder)}
    return next((children[name.lower()] for name in names if name.lower() in children), None)


def yolo_label_folder(images: Path) -> Path | None:
    """Return the label folder for a folder of images by YOLO's rule, or None if it does not exist.

    The last `images` in the path becomes `labels`. Roboflow's DOTA export has `labelTxt` there.
    """
    images = absolute(images)
    for ancestor in (images, *images.parents):
        if ancestor.name.lower() == "images":
            labels = subfolder(ancestor.parent, "labels", *dota.FOLDERS)
            if labels and (labels / images.relative_to(ancestor)).is_dir():
                return labels / images.relative_to(ancestor)
            break
    return None


def find_listed(path: Path, names: Sequence[str], images: Path | None, split: str) -> list[Path]:
    """Return the paths of the images `names` that the annotation file at `path` lists.

    They are searched for in `images` if it is given, and otherwise in the usual folders near the file.
    """
    if not names:
        raise DiffdetError(f"{path} lists no images; check that it is the annotation file")
    parent = absolute(path).parent
    usual_folders = (f"images/{split}", split, "", "images", "JPEGImages", "data")
    folders = [images] if images else [root / name for root in (parent, parent.parent) for name in usual_folders]
    # Some tools write the path that an image had on their machine, so the bare file names are tried too.
    for relative_paths in (names, [PurePosixPath(name).name for name in names]):
        folder = next((folder for folder in folders if (folder / relative_paths[0]).is_file()), None)
        if folder:
            name, count = Counter(relative_paths).most_common(1)[0]
            if count > 1:
                raise DiffdetError(f"{path} lists {name} twice; give each image one entry")
            return [folder / name for name in relative_paths]
    where = f"in {images}" if images else "near it"
    raise DiffdetError(f"{path} lists {names[0]}, which is not {where}; name the images' folder with --images")
