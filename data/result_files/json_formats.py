"""Reads result files in JSON: COCO's, and the one that `diffdet detect` writes for each image."""

import json
import logging
import math
from pathlib import Path

import numpy as np

from ...errors import DiffdetError, first_line
from ...geometry.boxes import corners
from ..files import read_text
from ..labels.coco import Record
from ..labels.fields import (
    BBOX_XYWHA,
    BBOX_XYXY,
    errors_at,
    parse_class_name,
    parse_points,
    refuse_unknown_shape_fields,
)
from .table import MAX_BYTES, Key, Table, number_rows, upright_corners

log = logging.getLogger(__name__)
_USUAL_FIELDS = frozenset({"image_id", "category_id", "bbox", "score"})


def read_json(path: Path) -> Table:
    """Read COCO results, as a list or within an annotation file, or one image's output of `diffdet detect`."""
    try:
        content = json.loads(read_text(path, MAX_BYTES))
    except (RecursionError, ValueError) as error:
        raise DiffdetError(f"{path} is not valid JSON ({first_line(error)}); check that it is complete") from None
    with errors_at(str(path), "check that it is a result file"):
        if isinstance(content, list):
            return _read_coco(path, content, {}, {})
        if "detections" in content:
            return _read_detect_output(path, content)
        if "annotations" in content:
            names = {entry["id"]: entry["file_name"] for entry in content.get("images", ()) if "file_name" in entry}
            classes = {entry["id"]: parse_class_name(entry["name"]) for entry in content.get("categories", ())}
            return _read_coco(path, content["annotations"], names, classes)
    raise DiffdetError(f"{path} holds neither COCO results nor the JSON of 'diffdet detect'; name such a file")


def _read_detect_output(path: Path, content: Record) -> Table:
    records = content["detections"]
    rows = [[record["score"], *record["box"]] for record in records]
    values = number_rows(rows, 6, lambda index: f"{path}, detection {index + 1}")
    classes = [parse_class_name(record["class"]) for record in records]
    return Table(path, [str(content["image"])] * len(records), classes, values[:, 0], corners(values[:, 1:]))


def _parse_key(value: object) -> Key:
    """Return an image's or a class's id as an int, or its name as text."""
    if isinstance(value, float) and value.is_integer():  # as tables of floats export their ids
        return int(value)
    if isinstance(value, int):
        return value
    if isinstance(value, str) and value.strip():
        return value.strip()
    raise ValueError(f"{value!r:.40} is neither an id nor a name")


def _shape(record: Record) -> list[float]:
    """Return a record's shape as 8 numbers (four corners), 5 (a rotated box) or 4 (x, y, w and h)."""
    outline, box = record.get("poly") or record.get("segmentation"), record.get("bbox") or []
    if isinstance(outline, list) and outline:
        parts = outline if isinstance(outline[0], list) else [outline]
        if len(parts) == 1 and len(parts[0]) == 8:
            return parts[0]
        if not box or all(len(part) == 2 for part in parts):
            vertices = np.vstack([parse_points(part, 1) for part in parts])
            if len(vertices) == 4:
                return vertices.ravel().tolist()
            return [*vertices.min(0), *np.ptp(vertices, axis=0)]
    if len(box) not in (4, 5, 8):
        raise ValueError("its bbox is not [x, y, w, h], [cx, cy, w, h, angle] or four corners")
    if len(box) == 4:
        refuse_unknown_shape_fields({name: record[name] for name in record.keys() - _USUAL_FIELDS})
        if record.get("bbox_mode") == BBOX_XYXY:
            return [box[0], box[1], box[2] - box[0], box[3] - box[1]]
    return box


def _rotated_corners(path: Path, boxes: np.ndarray, declared_degrees: bool) -> np.ndarray:
    """Return the corners (n, 4, 2) of rotated boxes (n, 5), whose unit of angle may have to be inferred.

    Detectron2 writes degrees anticlockwise. mmrotate writes radians clockwise, which never exceed a half turn.
    """
    if declared_degrees or np.abs(boxes[:, 4]).max() > math.pi + 0.01:
        log.info("reading the angles in %s as degrees anticlockwise, as Detectron2 writes them", path)
        return corners(boxes * [1, 1, 1, 1, -math.pi / 180])
    log.info("reading the angles in %s as radians clockwise, as mmrotate writes them", path)
    return corners(boxes)


def _read_coco(path: Path, records: list[Record], image_names: dict[Key, str], class_ids: dict[int, str]) -> Table:
    def locate(index: int) -> str:
        return f"{path}, detection {index + 1}"

    images, classes = [], []
    # Each record's score and shape, by the shape's length and then by the record's index.
    by_length: dict[int, dict[int, list[float]]] = {}
    for index, record in enumerate(records):
        with errors_at(locate(index)):
            if record.get("score") is None:
                raise DiffdetError(f"{locate(index)} has no score, and AP needs one; give results, not labels")
            image = _parse_key(record.get("file_name") or record["image_id"])
            images.append(image_names.get(image, image))
            classes.append(_parse_key(record.get("category_name") or record["category_id"]))
            shape = _shape(record)
            by_length.setdefault(len(shape), {})[index] = [record["score"], *shape]

    scores, outlines = np.empty(len(records)), np.empty((len(records), 4, 2))
    for length, rows in by_length.items():
        indices = list(rows)
        values = number_rows(list(rows.values()), 1 + length, lambda row: locate(indices[row]))  # noqa: B023
        scores[indices], shapes = values[:, 0], values[:, 1:]
        if length == 8:
            outlines[indices] = shapes.reshape(-1, 4, 2)
        elif (shapes[:, 2:4] < 0).any():
            smallest = indices[shapes[:, 2:4].min(1).argmin()]
            raise DiffdetError(f"{locate(smallest)}: its size is negative; correct it")
        elif length == 5:
            outlines[indices] = _rotated_corners(path, shapes, records[indices[0]].get("bbox_mode") == BBOX_XYWHA)
        else:
            outlines[indices] = upright_corners(np.hstack([shapes[:, :2], shapes[:, :2] + shapes[:, 2:]]))
    return Table(path, images, classes, scores, outlines, class_ids=class_ids)
