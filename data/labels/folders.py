"""Finds the split, the images and the labels of a dataset that is given as a folder, and calls the format's reader."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import DiffdetError
from ..sources import IMAGE_SUFFIXES, list_files
from . import coco, cvat, dota, yolo_dataset
from .layout import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    SPLIT_NAMES,
    DatasetRequest,
    folder_tree,
    subfolder,
    subfolders,
    yolo_label_folder,
)
from .pairing import ImageIndex, fold_case, is_companion, label_files, read_pairs, refuse_orphans
from .sample import Sample
from .text import read_lines
from .yolo import YoloReader, dataset_yaml_files, read_settings


def can_read(path: Path) -> bool:
    return path.is_dir()


def _subfolders_named(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return the subfolders with these names, in the order of `names`.

    A name may continue after a hyphen, as in JPEGImages-test and labelTxt-v1.0.
    """
    children = subfolders(folder)
    return [child for name in names for child in children if child.name.lower().partition("-")[0] == name]


def _dataset_yaml(folder: Path, request: DatasetRequest) -> Path | None:
    """Return the YAML file that says where this folder's splits are, if the folder is such a YOLO dataset."""
    if request.images or list_files(folder) or subfolder(folder, *dota.FOLDERS):
        return None
    splits = SPLIT_NAMES | {split.lower() for split in request.splits}
    yaml_files = [path for path in dataset_yaml_files(folder) if splits & read_settings(path).keys()]
    if len(yaml_files) > 1:
        raise DiffdetError(f"{folder} holds several YAML files; give one of them as the dataset")
    return yaml_files[0] if yaml_files else None


def _annotation_files(folder: Path) -> list[Path]:
    """Return the COCO and CVAT files in a folder. A file such as `a.png.json`, which `detect` writes, is not one."""
    files = [
        path for path in list_files(folder, [".json", ".xml"]) if Path(path.stem).suffix.lower() not in IMAGE_SUFFIXES
    ]
    return [path for path in files if coco.can_read(path) or cvat.can_read(path)]


def _read_annotation_file(files: Sequence[Path], request: DatasetRequest) -> list[Sample]:
    """Read the one of `files` that holds the requested split."""
    named = request.named_for_split(files)
    if named:
        files, request = named, replace(request, strict=False)
    files = [path for path in files if path.name.startswith("instances_")] or files  # COCO's captions are beside them
    if len(files) > 1:
        names = ", ".join(path.name for path in files[:5]) + (", ..." if len(files) > 5 else "")
        raise DiffdetError(
            f"{files[0].parent} holds several files that could be its labels ({names}); give one of them as the dataset"
        )
    if cvat.can_read(files[0]):
        return cvat.read(files[0], request)
    if request.strict:
        raise request.no_split(files[0].parent)
    return coco.read(files[0], request)


def _split_lists(folder: Path) -> dict[str, Path]:
    """Return the files in ImageSets/ by the name of their split, as VOC, DIOR-R and HRSC2016 have them."""
    sets = subfolder(folder, "imagesets")
    if not sets:
        return {}
    return {path.stem: path for path in list_files(subfolder(sets, "main") or sets, [".txt"])}


def _listed_names(path: Path) -> list[str]:
    """Return the image names in a split's list. VOC's lists for one class put 1, 0 or -1 after each name."""
    lines = [line.replace("\\", "/") for line in read_lines(path)]
    flagged = [re.fullmatch(r"(\S+)\s+(-1|0|1)", line) for line in lines]
    return [match[1] for match in flagged if match] if all(flagged) else lines


def _split_folder(folder: Path, request: DatasetRequest) -> Path:
    """Return the requested split's subfolder, or `folder` itself if it is not divided by split."""
    split = replace(request, strict=False).choose(folder, [child.name for child in subfolders(folder)])
    return folder / split if split else folder


def _searched_folders(folder: Path, dataset: Path) -> list[Path]:
    """Return `folder` with its subfolders, unless it is the dataset's root, below which there may be anything."""
    if folder == dataset and not yolo_label_folder(dataset):
        return [folder]
    return folder_tree(folder)


def _images_in_list(split_list: Path, index: ImageIndex) -> list[Path]:
    images = []
    for name in _listed_names(split_list):
        image = index.find(name)
        if image is None:
            raise DiffdetError(f"{split_list} lists the image {name}, which is missing; add it, or use --images")
        images.append(image)
    return images


def _read_label_files(
    dataset: Path,
    image_folders: Sequence[Path],
    label_folder: Path,
    split_lists: dict[str, Path],
    request: DatasetRequest,
) -> list[Sample]:
    """Read a dataset that has a label file for each image."""
    if label_folder != dataset:
        split_folder = _split_folder(label_folder, request)
        if split_folder != label_folder:
            request = replace(request, strict=False)
        label_folder = split_folder
    image_folders = [root if root == dataset else _split_folder(root, request) for root in image_folders]

    relative_paths = {}
    for root in image_folders:
        for folder in _searched_folders(root, dataset):
            relative_paths.update({image: image.relative_to(root) for image in list_files(folder)})
    index = ImageIndex(relative_paths)
    labels = [path for folder in _searched_folders(label_folder, dataset) for path in label_files(folder)]
    paired, orphans = index.pair(labels, label_folder)
    for root in image_folders:
        if root != dataset or yolo_label_folder(dataset):
            # In YOLO, overlooking a label file that was left beside its image would turn that image into background.
            text_files = [path for folder in _searched_folders(root, dataset) for path in list_files(folder, [".txt"])]
            paired_beside, orphans_beside = index.pair(set(text_files) - set(labels), root)
            paired = {**paired_beside, **paired}
            orphans += sorted(orphans_beside)

    images = list(relative_paths)
    split = request.choose(dataset, split_lists)
    if split:
        images = _images_in_list(split_lists[split], index)
        if orphans:  # the images of the other splits need not be there
            listed = {fold_case(name) for path in split_lists.values() for name in _listed_names(path)}
            orphans = [path for path in orphans if fold_case(path.stem) not in listed]
    refuse_orphans(orphans)
    if not images:
        raise DiffdetError(f"{dataset} holds no images; check the path")
    return read_pairs({image: paired.get(image, []) for image in images}, YoloReader(label_folder))


def _label_folders(folder: Path, image_folders: Sequence[Path]) -> list[Path]:
    """Return the folders that may hold the labels, in the order in which to search them."""
    versions = _subfolders_named(folder, ["labeltxt"])
    if len(versions) > 1 and not subfolder(folder, "labeltxt"):
        raise DiffdetError(f"{folder} has {versions[0].name} and {versions[1].name}; give one of them, with --images")
    # DIOR keeps its upright and its oriented labels in two subfolders.
    candidates = [
        subfolder(child, "oriented bounding boxes") or child for child in _subfolders_named(folder, LABEL_FOLDERS)
    ]
    yolo_labels = yolo_label_folder(folder)
    if yolo_labels:
        candidates.append(yolo_labels)
    return [*candidates, folder, *image_folders]


def _has_label_files(label_folder: Path, recursive: bool) -> bool:
    folders = folder_tree(label_folder) if recursive else [label_folder]
    return any(not is_companion(path) for folder in folders for path in label_files(folder))


def _inner_dataset(folder: Path, request: DatasetRequest) -> tuple[Path, DatasetRequest] | None:
    """Return the subfolder that holds the real dataset, with the request for it, or None if `folder` holds it.

    That subfolder is the requested split's, or the only folder that an archive unpacked to.
    """
    if _subfolders_named(folder, (*IMAGE_FOLDERS, *LABEL_FOLDERS)):
        return None
    split_folder = subfolder(folder, *request.splits)
    if split_folder:
        return split_folder, replace(request, strict=False)
    children = subfolders(folder)
    if (
        list_files(folder)
        or _annotation_files(folder)
        or _has_label_files(folder, recursive=False)
        or yolo_label_folder(folder)
    ):
        return None
    if any(child.name.lower() in SPLIT_NAMES for child in children):
        raise request.no_split(folder)
    if len(children) == 1 and not children[0].is_symlink():
        return children[0], request
    return None


def read(folder: Path, request: DatasetRequest) -> list[Sample]:
    yaml_file = _dataset_yaml(folder, request)
    if yaml_file:
        return yolo_dataset.read(yaml_file, request)
    split_lists = _split_lists(folder)
    full_dataset = subfolder(folder, "fulldataset")  # HRSC2016, whose lists lie beside it
    if full_dataset and split_lists:
        folder = full_dataset
    else:
        inner = _inner_dataset(folder, request)
        if inner:
            inner_folder, inner_request = inner
            return read(inner_folder, inner_request)

    image_folders = [request.images] if request.images else _subfolders_named(folder, IMAGE_FOLDERS) or [folder]
    for label_folder in _label_folders(folder, image_folders):
        if _has_label_files(label_folder, recursive=label_folder != folder):
            return _read_label_files(folder, image_folders, label_folder, split_lists, request)
        files = _annotation_files(label_folder)
        if files:
            return _read_annotation_file(files, request)
    if any(list_files(image_folder) for image_folder in image_folders):
        raise DiffdetError(f"{folder} has no labels; put them beside the images, or in labels/ beside images/")
    raise DiffdetError(f"{folder} is not a dataset; name a folder of images and labels, or its YAML, JSON or XML file")
