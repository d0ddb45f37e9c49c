"""Finds the result files at a path, and makes each image's `Detections` from them."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...errors import DiffdetError
from ...geometry.average_precision import nearest
from ...geometry.boxes import from_corners, from_hulls, hulls
from ..images import open_image
from ..labels.layout import tree
from ..labels.sample import Sample
from ..labels.yolo import NAME_LISTS, legend_near
from ..results import Detections
from ..sources import IMAGES, listing
from .classes import ClassIndex
from .images import ImageIndex
from .json_formats import read_json
from .table import Table
from .text_formats import DOTA_NAME, read_csv, read_dota, read_yolo

log = logging.getLogger(__name__)
_FORMATS = "a folder of DOTA's Task1 files or of YOLO's text files, a COCO JSON file, or the output of 'diffdet detect'"
_CUT_SCORE = 0.1  # results with no lower score than this were cut at a threshold
_CHECKED_IMAGES, _CHECKED_LEAST = 200, 10  # how many images the plausibility checks read, and detections they need


def _read_file(path: Path) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".json":
        return read_json(path)
    if suffix in (".csv", ".tsv"):
        return read_csv(path)
    if DOTA_NAME.fullmatch(path.name):
        return read_dota(path)
    raise DiffdetError(f"{path} is not in a result format that can be scored; name {_FORMATS}")


def _one_folder(root: Path, files: Sequence[Path]) -> None:
    folders = sorted({path.parent for path in files})
    if len(folders) > 1:
        raise DiffdetError(f"{root} holds results in both {folders[0]} and {folders[1]}; name one of them")


def _read_folder(folder: Path) -> list[Table]:
    """`detect` may have written the same results in several formats, of which the most exact is read."""
    files = [path for inner in tree(folder) for path in listing(inner, (".json", ".csv", ".txt"))]
    for suffix in (".json", ".csv"):
        per_image = [
            path for path in files if path.suffix.lower() == suffix and Path(path.stem).suffix.lower() in IMAGES
        ]
        if per_image:
            return [_read_file(path) for path in per_image]
    for task in ("task1_", "task2_"):
        per_class = [path for path in files if DOTA_NAME.fullmatch(path.name) and path.name.lower().startswith(task)]
        if per_class:
            _one_folder(folder, per_class)
            return [read_dota(path) for path in per_class]
    whole = [path for path in files if path.suffix.lower() == ".json"]
    if len(whole) > 1:
        raise DiffdetError(f"{folder} holds both {whole[0]} and {whole[1]}; name the one with the results")
    if whole:
        return [read_json(whole[0])]
    texts = [path for path in files if path.suffix.lower() == ".txt" and path.name.lower() not in NAME_LISTS]
    if not texts:
        raise DiffdetError(f"{folder} holds no result files; name {_FORMATS}")
    # YOLO's files lie in labels/ or directly in the folder. A list of names further up may be another model's.
    legend = legend_near(texts[0].parent, levels_up=int(texts[0].parent.name.lower() == "labels"))
    names = legend.names if legend else {}
    return [read_yolo(path, str(path.relative_to(folder).with_suffix("")), names) for path in texts]


def _check_classes(path: Path, classes: ClassIndex, labels: np.ndarray) -> None:
    """A class that only the results have, beside one that only the dataset has, is likely one class under two names."""
    counts = np.bincount(labels, minlength=len(classes.names))
    undetected = [name for name, count in zip(classes.scored, counts, strict=False) if not count]
    unknown = classes.unknown()
    if unknown and undetected:
        raise DiffdetError(
            f"{path} has classes that the dataset lacks ({', '.join(unknown[:20])}) and no detections of its "
            f"{', '.join(undetected[:20])}. Rename each as in --class-map '{unknown[0]}={undetected[0]}', "
            f"or drop it as in --class-map '{unknown[0]}='"
        )
    if unknown:
        log.info("the dataset has no %s: those detections are false alarms, and change no AP", ", ".join(unknown))
    if undetected:
        log.warning("%s has no detections of %s, which scores an AP of 0", path, ", ".join(undetected))


def _check_plausible(path: Path, samples: Sequence[Sample], results: Sequence[Detections], classes: ClassIndex) -> None:
    """Look at what the best detections lie on, which shows wrong class numbers, image ids or coordinates."""
    lies_on = np.zeros((len(classes.names), len(classes.names) + 1), int)  # the last column is for unscored classes
    checked = 0
    stride = -(-len(samples) // _CHECKED_IMAGES)
    for sample, found in zip(samples[::stride], results[::stride], strict=True):
        best = found[: len(sample.boxes)]
        index, overlap = nearest(from_hulls(hulls(best.boxes)), from_hulls(hulls(sample.boxes)))
        close = overlap >= 0.5
        np.add.at(lies_on, (best.labels[close], sample.labels(found.classes)[index[close]]), 1)
        checked += len(best)
    if checked >= _CHECKED_LEAST and lies_on.sum() < 0.05 * checked:
        log.warning(
            "only %d of %d top detections in %s lie on a labelled object; check that its image ids, "
            "its columns and its image sizes are those expected",
            *(lies_on.sum(), checked, path),
        )
    # Single classes are often confused, but most of a detector's boxes on objects have the right class.
    guessed = list(classes.guessed)
    on_objects, agreeing = lies_on[guessed, :-1].sum(), lies_on[guessed, guessed].sum()
    if on_objects >= _CHECKED_LEAST and agreeing < on_objects / 3:
        mistakes = lies_on[guessed, :-1] * (np.arange(len(classes.names)) != np.array(guessed)[:, None])
        row, other = np.unravel_index(mistakes.argmax(), mistakes.shape)
        number, name = classes.guessed[guessed[row]], classes.names[guessed[row]]
        raise DiffdetError(
            f"{path} seems to number its classes otherwise than the dataset: {number} is the dataset's {name}, but "
            f"those boxes lie on {classes.names[other]}. Name the numbers with --class-map"
        )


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
        classes: the classes to score, by default all that the dataset labels.

    Raises:
        DiffdetError: a file is malformed or lacks scores, or its images or classes do not fit the dataset.
    """
    if not path.exists():
        raise DiffdetError(f"{path} does not exist; check the path")
    tables = _read_folder(path) if path.is_dir() else [_read_file(path)]
    class_keys = {key for table in tables for key in table.classes}
    if not class_keys:
        raise DiffdetError(f"{path} holds no detections; check that it is the right path")

    image_index, class_index = ImageIndex(samples), ClassIndex(samples, class_map or {}, classes)
    image_parts, label_parts = [], []
    for table in tables:
        label_of = {key: class_index.label(key, table, len(class_keys) == 1) for key in dict.fromkeys(table.classes)}
        label_parts.append(np.array([label_of[key] for key in table.classes], np.int64))
        image_parts.append(np.array([image_index.find(key, table.path) for key in table.images], np.int64))
        if table.normalised and table.images:
            table.corners *= open_image(samples[image_parts[-1][0]].image).shape[1::-1]
    images, labels = np.concatenate(image_parts), np.concatenate(label_parts)
    scores = np.concatenate([table.scores for table in tables]).astype(np.float32)
    outlines = np.concatenate([table.corners for table in tables])
    if np.abs(outlines).max() < 2:
        raise DiffdetError(f"the coordinates in {path} are shares of the image; write them in pixels")
    _check_classes(path, class_index, labels[labels >= 0])

    order = np.lexsort((-scores, images))
    order = order[labels[order] >= 0]
    names = tuple(class_index.names)
    results = [
        Detections(from_corners(outlines[rows]).astype(np.float32), scores[rows], labels[rows], names)
        for rows in np.split(order, np.searchsorted(images[order], np.arange(1, len(samples))))
    ]
    _check_plausible(path, samples, results, class_index)
    empty = sum(not len(found) for found in results)
    if empty:
        log.warning("%s has no detections for %d of the %d images", path, empty, len(samples))
    if scores.min() > _CUT_SCORE:
        log.warning(
            "the lowest score in %s is %.2f, so AP is lower than with all detections kept ('diffdet detect --score 0')",
            *(path, scores.min()),
        )
    return results


def are_upright(results: Sequence[Detections]) -> bool:
    """Return whether every box lies along the image's axes, to within the rounding of a text file."""
    boxes = np.concatenate([found.boxes for found in results])
    return bool((np.abs(np.sin(2 * boxes[:, 4])) * boxes[:, 2] < 0.1).all())
