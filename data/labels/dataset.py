"""Finds a dataset's images and labels, pairs them by stem, and checks both before any long work."""

import glob
from collections.abc import Sequence
from pathlib import Path

from ...errors import DiffdetError
from ..files import read_text
from ..images import open_image
from ..sources import absolute, listing
from . import yolo
from .coco import Coco
from .markup import read_xml
from .sample import Sample
from .text import read_dota

SPLITS = {"val": ("val", "valid", "validation", "test"), "train": ("train", "trainval")}
"""The names tried, in order, when a dataset has splits and none is asked for."""

_IMAGE_FOLDERS = ("images", "jpegimages", "allimages")
_LABEL_FOLDERS = ("labeltxt", "annfiles", "annotations", "labels")
_NOT_LABELS = ("classes", "readme", "license")


def _child(folder: Path, *names: str) -> Path | None:
    """The first of these that `folder` has, in any letter case."""
    children = {child.name.lower(): child for child in folder.iterdir()}
    return next((children[name.lower()] for name in names if name.lower() in children), None)


def _by_stem(paths: Sequence[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if (twin := found.setdefault(path.stem.lower(), path)) != path:
            raise DiffdetError(f"{twin} and {path} share a name, so labels cannot be paired; rename one")
    return found


def _read_coco(path: Path, images: Path | None) -> list[Sample]:
    coco, home = Coco(path), absolute(path).parent
    if not coco.images:
        raise DiffdetError(f"{path} lists no images; check that it is the annotation file")
    split = path.stem.rpartition("_")[2]  # instances_val2017.json goes with val2017/
    places = [root / name for root in (home, home.parent) for name in ("", "images", split, f"images/{split}")]
    first = next(iter(coco.images.values()))
    if not (images := images or next((place for place in places if (place / first).is_file()), None)):
        raise DiffdetError(f"{path} lists {first}, which is not near it; name the images' folder with --images")
    samples = [Sample.of(images / coco.images[key], objects) for key, objects in coco.objects().items()]
    for sample in samples:
        open_image(sample.image)
    return samples


def _listed(folder: Path, splits: Sequence[str]) -> list[str] | None:
    """The stems of a split, in a dataset that lists them in ImageSets/, as DIOR-R and HRSC2016 do."""
    if not (sets := _child(folder, "imagesets")):
        return None
    sets = _child(sets, "main") or sets
    if not (chosen := _child(sets, *(f"{split}.txt" for split in splits))):
        raise DiffdetError(f"{sets} has no {splits[0]}.txt; choose another --split")
    return [line.split()[0].lower() for line in read_text(chosen).splitlines() if line.strip()]


def _folders(folder: Path, images: Path | None, splits: Sequence[str]) -> tuple[list[Path], Path]:
    """Where the images and the labels are. DIOR-R has two folders of each."""
    children = sorted(child for child in folder.iterdir() if child.is_dir())
    pictures = [child for child in children if child.name.lower().partition("-")[0] in _IMAGE_FOLDERS]
    labels = _child(folder, *_LABEL_FOLDERS) or (
        folder if listing(folder, [".txt", ".xml"]) else yolo.labels_folder(folder)
    )
    if not labels.is_dir():
        raise DiffdetError(f"{folder} has no labels; they belong in {labels}")
    labels = _child(labels, "oriented bounding boxes", *splits) or labels
    return [images] if images else [_child(own, *splits) or own for own in pictures] or [folder], labels


def _read_folder(folder: Path, image_folder: Path | None, splits: Sequence[str]) -> list[Sample]:
    picture_folders, label_folder = _folders(folder, image_folder, splits)
    images = _by_stem([image for own in picture_folders for image in listing(own)])
    files = [p for p in listing(label_folder, [".xml"]) if not p.name.lower().endswith(".aux.xml")]
    files = files or [p for p in listing(label_folder, [".txt"]) if not p.stem.lower().startswith(_NOT_LABELS)]
    if not files and (annotations := listing(label_folder, [".json"])):
        named = [path for path in annotations if any(split in path.stem.lower() for split in splits)]
        if len(choices := annotations if len(annotations) == 1 else named) != 1:
            raise DiffdetError(f"{label_folder} holds several JSON files; give the annotation file as the dataset")
        return _read_coco(choices[0], image_folder)
    if not images and not files:
        raise DiffdetError(f"{folder} is not a dataset; name a folder of images and labels, a YAML or a JSON file")

    labels = _by_stem(files)
    if (stems := _listed(folder, splits)) is not None:
        if absent := [stem for stem in stems if stem not in images]:
            raise DiffdetError(f"{folder} lists the image {absent[0]}, which it lacks; add it, or use --images")
        images = {stem: images[stem] for stem in stems}
    elif orphans := sorted(labels.keys() - images.keys()):
        raise DiffdetError(f"{labels[orphans[0]]} has no image; add the image, use --images, or remove the labels")
    if not images:
        raise DiffdetError(f"{folder} holds no images; check the path")
    xml = bool(files) and files[0].suffix.lower() == ".xml"
    if not xml and label_folder.name.lower() not in _LABEL_FOLDERS[:2] and (names := yolo.names_near(label_folder)):
        return yolo.read_samples([(image, labels.get(stem)) for stem, image in images.items()], names)
    if unlabelled := sorted(images.keys() - labels.keys()):
        raise DiffdetError(f"{images[unlabelled[0]]} has no label file; add one, without objects if it shows none")
    for image in images.values():
        open_image(image)
    return [Sample.of(image, (read_xml if xml else read_dota)(labels[stem])) for stem, image in images.items()]


def read_dataset(
    path: Path, splits: Sequence[str] = SPLITS["val"], images: Path | None = None, strict: bool = False
) -> list[Sample]:
    """A folder, a YOLO YAML file or a COCO JSON file. One with splits gives the first of `splits` that it has.

    With `strict`, one without such a split is refused, and not taken whole.
    """
    for given in filter(None, (path, images)):
        if not given.exists():
            raise DiffdetError(f"{given} does not exist; check the path")
    if path.is_dir():
        if not listing(path) and not _child(path, *_LABEL_FOLDERS[:2]) and (found := yolo.descriptions(path)):
            if len(found) > 1:
                raise DiffdetError(f"{path} holds several YAML files; give one of them as the dataset")
            return yolo.read_description(found[0], splits)
        if not _child(path, *_LABEL_FOLDERS, *_IMAGE_FOLDERS) and (own := _child(path, *splits)) and own.is_dir():
            return _read_folder(own, images, splits)
        if strict and not _child(path, "imagesets") and not any(path.glob(f"*/*{glob.escape(splits[0])}*")):
            raise DiffdetError(f"{path} has no split {splits[0]!r}; name the split's own folder, without --split")
        return _read_folder(path, images, splits)
    if path.suffix.lower() in yolo.YAML:
        return yolo.read_description(path, splits)
    if path.suffix.lower() == ".json":
        return _read_coco(path, images)
    raise DiffdetError(f"{path} is not a dataset; name a folder of images and labels, a YAML or a JSON file")
