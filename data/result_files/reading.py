"""Finds the result files at a path, and makes each image's `Detections` from them."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import DiffdetError
from ...geometry.average_precision import nearest
from ...geometry.boxes import from_corners, from_xyxy, to_xyxy
from ..images import open_image
from ..labels.layout import folder_tree
from ..labels.sample import Sample
from ..labels.yolo import NAME_LISTS, schema_near
from ..results import Detections
from ..sources import IMAGE_SUFFIXES, list_files
from .classes import ClassIndex
from .images import SampleIndex
from .json_formats import read_json
from .table import Table
from .text_formats import DOTA_NAME, read_csv, read_dota, read_yolo

log = logging.getLogger(__name__)
_FORMATS = "a folder of DOTA's Task1 files or of YOLO's text files, a COCO JSON file, or the output of 'diffdet detect'"
_CUT_SCORE = 0.1  # if every score is above this, the results were probably cut at a threshold
_CHECKED_IMAGES = 200  # the plausibility checks read at most this many
_MIN_CHECKED_DETECTIONS = 10  # with fewer, those checks conclude nothing
_ON_UNSCORED, _ON_NOTHING = -2, -1  # the last two columns of the confusion matrix


def _read_file(path: Path) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return read_json(path)
    if suffix in (".csv", ".tsv"):
        return read_csv(path)
    if DOTA_NAME.fullmatch(path.name):
        return read_dota(path)
    raise DiffdetError(f"{path} is not in a result format that can be scored; name {_FORMATS}")


def _refuse_several_folders(root: Path, files: Sequence[Path]) -> None:
    folders = sorted({path.parent for path in files})
    if len(folders) > 1:
        raise DiffdetError(f"{root} holds results in both {folders[0]} and {folders[1]}; name one of them")


def _read_folder(folder: Path) -> list[Table]:
    """Read the result files in and below a folder.

    `detect` may have written the same results in several formats. Only the most exact of them is read.
    """
    files = [path for subfolder in folder_tree(folder) for path in list_files(subfolder, (".json", ".csv", ".txt"))]
    for suffix in (".json", ".csv"):
        per_image = [
            path for path in files if path.suffix.lower() == suffix and Path(path.stem).suffix.lower() in IMAGE_SUFFIXES
        ]
        if per_image:
            return [_read_file(path) for path in per_image]
    for task in ("task1_", "task2_"):
        per_class = [path for path in files if DOTA_NAME.fullmatch(path.name) and path.name.lower().startswith(task)]
        if per_class:
            _refuse_several_folders(folder, per_class)
            return [read_dota(path) for path in per_class]
    json_files = [path for path in files if path.suffix.lower() == ".json"]
    if len(json_files) > 1:
        raise DiffdetError(f"{folder} holds both {json_files[0]} and {json_files[1]}; name the one with the results")
    if json_files:
        return [read_json(json_files[0])]
    texts = [path for path in files if path.suffix.lower() == ".txt" and path.name.lower() not in NAME_LISTS]
    if not texts:
        raise DiffdetError(f"{folder} holds no result files; name {_FORMATS}")
    # YOLO's files lie in labels/ or directly in the folder. A list of names further up may be another model's.
    schema = schema_near(texts[0].parent, levels_up=int(texts[0].parent.name.lower() == "labels"))
    names = schema.names if schema else {}
    return [read_yolo(path, str(path.relative_to(folder).with_suffix("")), names) for path in texts]


def _confusion_matrix(samples: Sequence[Sample], results: Sequence[Detections]) -> np.ndarray:
    """Count the best detections of some images by their class (rows) and the class of the object under them.

    Two more columns count the detections on an object of an unscored class, and those on nothing.
    """
    classes = results[0].classes
    confusion = np.zeros((len(classes), len(classes) + 2), int)
    stride = math.ceil(len(samples) / _CHECKED_IMAGES)
    for sample, detections in zip(samples[::stride], results[::stride], strict=True):
        best = detections[: len(sample.boxes)]
        index, overlap = nearest(from_xyxy(to_xyxy(best.boxes)), from_xyxy(to_xyxy(sample.boxes)))
        labels = sample.labels(classes)[index]
        columns = np.where(labels < 0, _ON_UNSCORED, labels)
        columns = np.where(overlap < 0.5, _ON_NOTHING, columns)
        np.add.at(confusion, (best.labels, columns), 1)
    return confusion


def _check_names(path: Path, classes: ClassIndex, detected: np.ndarray, confusion: np.ndarray) -> None:
    """Refuse a class that only the results have if its boxes lie on a class that only the dataset has."""
    scored = len(classes.scored)
    for label in range(scored, len(classes.names)):
        name, object_label = classes.names[label], int(confusion[label, :scored].argmax())
        if not detected[object_label] and confusion[label, object_label] > confusion[label, :_ON_NOTHING].sum() / 2:
            raise DiffdetError(
                f"{path} has the class {name}, which the dataset lacks, and those boxes lie on its "
                f"{classes.names[object_label]}. Rename it with --class-map '{name}={classes.names[object_label]}', "
                f"or drop it with --class-map '{name}='"
            )
    extra = ", ".join(map(repr, classes.names[scored:][:20]))
    if not detected[:scored].any():
        raise DiffdetError(
            f"none of the classes in {path} ({extra or 'all were dropped'}) is one to score "
            f"({', '.join(classes.scored[:20])}); rename them with --class-map OLD=NEW"
        )
    if extra:
        log.warning("the dataset labels no %s: those detections are false alarms, and change no AP", extra)


def _check_numbering(path: Path, classes: ClassIndex, confusion: np.ndarray) -> None:
    """Refuse results whose class numbers seem to differ from the dataset's.

    A detector may confuse single classes, but most of its boxes that lie on objects have the right class.
    """
    assumed = list(classes.assumed)
    on_objects = confusion[assumed, :_ON_UNSCORED]
    if on_objects.sum() < _MIN_CHECKED_DETECTIONS or confusion[assumed, assumed].sum() >= on_objects.sum() / 2:
        return
    on_objects[range(len(assumed)), assumed] = 0
    row, object_label = np.unravel_index(on_objects.argmax(), on_objects.shape)
    number, name = classes.assumed[assumed[row]], classes.names[assumed[row]]
    raise DiffdetError(
        f"{path} seems to number its classes differently from the dataset: {number} is the dataset's {name}, but "
        f"those boxes lie on {classes.names[object_label]}. Name the numbers with --class-map"
    )


def _warn_of_low_ap(path: Path, results: Sequence[Detections], confusion: np.ndarray) -> None:
    """Warn of anything that makes AP lower than the detector deserves, but that the user may have intended."""
    checked, on_objects = confusion.sum(), confusion[:, :_ON_NOTHING].sum()
    if checked >= _MIN_CHECKED_DETECTIONS and on_objects < 0.05 * checked:
        message = "only %d of %d top detections in %s lie on an object; check its image ids, columns and image sizes"
        log.warning(message, on_objects, checked, path)
    empty = sum(not len(detections) for detections in results)
    if empty:
        log.warning("%s has no detections for %d of the %d images", path, empty, len(results))
    lowest = min(detections.scores.min(initial=1) for detections in results)
    if lowest > _CUT_SCORE:
        log.warning("the lowest score in %s is %.2f; AP needs the low ones too, as from detect --score 0", path, lowest)


def _keep_classes(results: Sequence[Detections], kept: np.ndarray) -> list[Detections]:
    """Return the results with only the classes that the mask `kept` marks, which include all detected ones."""
    names = tuple(itertools.compress(results[0].classes, kept))
    labels = kept.cumsum() - 1  # the new label of each old one
    return [replace(detections, labels=labels[detections.labels], classes=names) for detections in results]


def read_results(
    path: Path,
    samples: Sequence[Sample],
    class_map: Mapping[str, str] | None = None,
    classes: Sequence[str] | None = None,
) -> list[Detections]:
    """Read a detector's results, and return the `Detections` of each sample in pixels, best first.

    Args:
        path: a file or a folder in one of the formats of docs/evaluation.md.
        samples: the dataset. An image that the results do not mention has no detections.
        class_map: new names for the results' class names or numbers. An empty name drops the class.
        classes: the classes to score, by default the dataset's classes that the files detect or name.

    Raises:
        DiffdetError: a file is malformed or lacks scores, or its images or classes do not fit the dataset.
    """
    if not path.exists():
        raise DiffdetError(f"{path} does not exist; check the path")
    tables = _read_folder(path) if path.is_dir() else [_read_file(path)]
    class_keys = {key for table in tables for key in table.classes}
    if not class_keys:
        raise DiffdetError(f"{path} holds no detections; check that it is the right path")

    sample_index, class_index = SampleIndex(samples), ClassIndex(samples, class_map or {}, classes)
    image_parts, label_parts = [], []
    for table in tables:
        label_of = {key: class_index.label(key, table, len(class_keys) == 1) for key in dict.fromkeys(table.classes)}
        label_parts.append(np.array([label_of[key] for key in table.classes], np.int64))
        image_parts.append(np.array([sample_index.find(key, table.path) for key in table.images], np.int64))
        if table.normalised and table.images:
            sample = samples[image_parts[-1][0]]  # a YOLO file is about one image
            height, width = open_image(sample.image).shape[:2]
            table.corners *= (width, height)
    images, labels = np.concatenate(image_parts), np.concatenate(label_parts)
    scores = np.concatenate([table.scores for table in tables]).astype(np.float32)
    outlines = np.concatenate([table.corners for table in tables])
    if np.abs(outlines).max() < 2:
        raise DiffdetError(f"the coordinates in {path} are fractions of the image's size; write them in pixels")

    order = np.lexsort((-scores, images))  # by image, then best first
    order = order[labels[order] >= 0]  # without the dropped classes
    rows_by_sample = np.split(order, np.searchsorted(images[order], np.arange(1, len(samples))))
    names = tuple(class_index.names)
    results = [
        Detections(from_corners(outlines[rows]).astype(np.float32), scores[rows], labels[rows], names)
        for rows in rows_by_sample
    ]
    detected = np.bincount(labels[order], minlength=len(names)) > 0
    confusion = _confusion_matrix(samples, results)
    _check_names(path, class_index, detected, confusion)
    _check_numbering(path, class_index, confusion)
    _warn_of_low_ap(path, results, confusion)
    return results if classes else _keep_classes(results, detected | class_index.declared(tables))


def are_upright(results: Sequence[Detections]) -> bool:
    """Return whether every box lies along the image's axes, to within the rounding of a text file."""
    boxes = np.concatenate([detections.boxes for detections in results])
    return bool((np.abs(np.sin(2 * boxes[:, 4])) * boxes[:, 2] < 0.1).all())
