"""A dataset given as a folder: finds its split, its images and its labels, and leaves the rest to their readers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import DiffdetError
from ..files import read_text
from ..sources import IMAGES, listing
from . import coco, cvat, description, dota
from .layout import IMAGE_FOLDERS, LABEL_FOLDERS, SPLIT_NAMES, Request, label_folder_of, subfolder, subfolders, tree
from .pairing import ImageIndex, fold, is_companion, label_files, read_pairs, refuse_orphans
from .sample import Sample
from .yolo import Yolo, descriptions, read_settings


def owns(path: Path) -> bool:
    return path.is_dir()


def _named(folder: Path, names: Sequence[str]) -> list[Path]:
    """Subfolders in the order of `names`, which may go on after a hyphen, as in JPEGImages-test and labelTxt-v1.0."""
    children = subfolders(folder)
    return [own for name in names for own in children if own.name.lower().partition("-")[0] == name]


def _description(folder: Path, request: Request) -> Path | None:
    """The YAML file that says where this folder's splits are."""
    if request.images or listing(folder) or subfolder(folder, *dota.FOLDERS):
        return None
    splits = SPLIT_NAMES | {split.lower() for split in request.splits}
    found = [path for path in descriptions(folder) if splits & read_settings(path).keys()]
    if len(found) > 1:
        raise DiffdetError(f"{folder} holds several YAML files; give one of them as the dataset")
    return found[0] if found else None


def _annotation_files(folder: Path) -> list[Path]:
    """The files that may hold a whole dataset's labels. `a.png.json`, which `detect` writes, does not."""
    files = [path for path in listing(folder, [".json", ".xml"]) if Path(path.stem).suffix.lower() not in IMAGES]
    return [path for path in files if coco.owns(path) or cvat.owns(path)]


def _read_annotation_file(files: Sequence[Path], request: Request) -> list[Sample]:
    named = request.named_for_split(files)
    if named:
        files, request = named, replace(request, strict=False)
    files = [path for path in files if path.name.startswith("instances_")] or files  # COCO's captions are beside them
    if len(files) > 1:
        raise DiffdetError(f"{files[0].parent} holds several annotation files; give one of them as the dataset")
    if cvat.owns(files[0]):
        return cvat.read(files[0], request)
    if request.strict:
        raise request.no_split(files[0].parent)
    return coco.read(files[0], request)


def _split_lists(folder: Path) -> dict[str, Path]:
    """The lists in ImageSets/ by name, as VOC, DIOR-R and HRSC2016 have them."""
    sets = subfolder(folder, "imagesets")
    if not sets:
        return {}
    return {path.stem: path for path in listing(subfolder(sets, "main") or sets, [".txt"])}


def _listed_names(path: Path) -> list[str]:
    """VOC's lists for one class put 1, 0 or -1 after each name."""
    lines = [line.strip().replace("\\", "/") for line in read_text(path).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#")]
    flagged = [re.fullmatch(r"(\S+)\s+(-1|0|1)", line) for line in lines]
    return [match[1] for match in flagged if match] if all(flagged) else lines


def _in_split(folder: Path, request: Request) -> Path:
    """The wanted split's subfolder, if the folder is divided by split."""
    split = replace(request, strict=False).choose(folder, [own.name for own in subfolders(folder)])
    return folder / split if split else folder


def _read_label_files(
    folder: Path, image_folders: Sequence[Path], label_folder: Path, lists: dict[str, Path], request: Request
) -> list[Sample]:
    def with_subfolders(own: Path) -> list[Path]:
        """Below the dataset's own folder there may be anything, such as results."""
        return [own] if own == folder and not label_folder_of(folder) else tree(own)

    if label_folder != folder:
        divided = _in_split(label_folder, request)
        if divided != label_folder:
            request = replace(request, strict=False)
        label_folder = divided
    image_folders = [own if own == folder else _in_split(own, request) for own in image_folders]
    images = {
        image: image.relative_to(own) for own in image_folders for sub in with_subfolders(own) for image in listing(sub)
    }
    index = ImageIndex(images)
    labels = [path for sub in with_subfolders(label_folder) for path in label_files(sub)]
    paired, orphans = index.pair(labels, label_folder)
    for own in image_folders:
        if own != folder or label_folder_of(folder):
            # In YOLO, a label file that was left beside its image would turn that image into background.
            left = [path for sub in with_subfolders(own) for path in listing(sub, [".txt"])]
            beside, lost = index.pair(set(left) - set(labels), own)
            paired, orphans = {**beside, **paired}, orphans + sorted(lost)

    split, wanted = request.choose(folder, lists), list(images)
    if split:
        wanted = []
        for name in _listed_names(lists[split]):
            image = index.find(name)
            if image is None:
                raise DiffdetError(f"{lists[split]} lists the image {name}, which is missing; add it, or use --images")
            wanted.append(image)
        if orphans:  # the images of the other splits need not be there
            elsewhere = {fold(name) for path in lists.values() for name in _listed_names(path)}
            orphans = [path for path in orphans if fold(path.stem) not in elsewhere]
    refuse_orphans(orphans)
    if not wanted:
        raise DiffdetError(f"{folder} holds no images; check the path")
    return read_pairs({image: paired.get(image, []) for image in wanted}, Yolo(label_folder))


def _label_folders(folder: Path, image_folders: Sequence[Path]) -> list[Path]:
    """Where the labels may be, in the order in which they are looked for."""
    versions = _named(folder, ["labeltxt"])
    if len(versions) > 1 and not subfolder(folder, "labeltxt"):
        raise DiffdetError(f"{folder} has {versions[0].name} and {versions[1].name}; give one of them, with --images")
    named = [subfolder(own, "oriented bounding boxes") or own for own in _named(folder, LABEL_FOLDERS)]
    twin = label_folder_of(folder)
    return [*named, *([twin] if twin else []), folder, *image_folders]


def _has_label_files(label_folder: Path, deep: bool) -> bool:
    folders = tree(label_folder) if deep else [label_folder]
    return any(not is_companion(path) for own in folders for path in label_files(own))


def _inner_dataset(folder: Path, request: Request) -> tuple[Path, Request] | None:
    """A split's own folder, or the only folder that an archive unpacked to."""
    if _named(folder, (*IMAGE_FOLDERS, *LABEL_FOLDERS)):
        return None
    own = subfolder(folder, *request.splits)
    if own:
        return own, replace(request, strict=False)
    children = subfolders(folder)
    if listing(folder) or _annotation_files(folder) or _has_label_files(folder, deep=False) or label_folder_of(folder):
        return None
    if any(child.name.lower() in SPLIT_NAMES for child in children):
        raise request.no_split(folder)
    if len(children) == 1 and not children[0].is_symlink():
        return children[0], request
    return None


def read(folder: Path, request: Request) -> list[Sample]:
    found = _description(folder, request)
    if found:
        return description.read(found, request)
    lists = _split_lists(folder)
    whole = subfolder(folder, "fulldataset")  # HRSC2016, whose lists lie beside it
    if whole and lists:
        folder = whole
    else:
        inner = _inner_dataset(folder, request)
        if inner:
            return read(*inner)

    image_folders = [request.images] if request.images else _named(folder, IMAGE_FOLDERS) or [folder]
    for label_folder in _label_folders(folder, image_folders):
        if _has_label_files(label_folder, deep=label_folder != folder):
            return _read_label_files(folder, image_folders, label_folder, lists, request)
        files = _annotation_files(label_folder)
        if files:
            return _read_annotation_file(files, request)
    if any(listing(own) for own in image_folders):
        raise DiffdetError(f"{folder} has no labels; put them beside the images, or in labels/ beside images/")
    raise DiffdetError(f"{folder} is not a dataset; name a folder of images and labels, or its YAML, JSON or XML file")
