"""Reads COCO and LVIS annotation files: upright boxes, outlines, masks, and CVAT's and Detectron2's rotated boxes."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DiffdetError, first_line, quietly
from ..files import read_text
from ..images import open_image
from . import labelme
from .annotation import Annotation, check_size, make_sample
from .fields import (
    BBOX_XYWH,
    BBOX_XYWHA,
    BBOX_XYXY,
    errors_at,
    mask_outline,
    parse_class_name,
    parse_difficult,
    parse_numbers,
    parse_points,
    refuse_unknown_shape_fields,
    rotated_box,
)
from .layout import DatasetRequest, find_listed
from .sample import Sample, class_key

MAX_BYTES = 2 << 30  # LVIS's training annotations are 1.1 GB

_DIFFICULT_FLAGS = ("iscrowd", "ignore", "difficult")
Record = dict[str, Any]  # one JSON object


def _file_name(image: Record) -> str:
    """Return an image's path. LVIS gives only a URL, which ends in COCO's folder and file name."""
    name = image.get("file_name") or "/".join(image["coco_url"].split("/")[-2:])
    return name.replace("\\", "/")


class Coco:
    """A parsed annotation file. `classes` and `images` give the name of each category and image by its id."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = json.loads(read_text(path, MAX_BYTES))
            if not isinstance(content, dict):
                raise ValueError("it is not a JSON object")
            categories = sorted(content["categories"], key=lambda category: category["id"])
            self.classes = {category["id"]: parse_class_name(category["name"]) for category in categories}
            self.root_ids = {category["id"] for category in categories if category.get("supercategory") == "none"}
            self.image_entries = list(content.get("images", []))
            self.images = {entry["id"]: _file_name(entry) for entry in self.image_entries}
            self.annotations = content.get("annotations")
            if len(self.images) < len(self.image_entries):
                raise ValueError("two images share an id")
            if any(self.classes[category["id"]] != parse_class_name(category["name"]) for category in categories):
                raise ValueError("two categories share an id")
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            raise DiffdetError(
                f"{path} is not a COCO annotation file ({cause}); check that it is the right file, and complete"
            ) from None


def can_read(path: Path) -> bool:
    return path.suffix.lower() == ".json" and path.is_file() and not labelme.can_read(path)


def _mask_outline(encoded: Record, shape: tuple[int, ...]) -> np.ndarray:
    """Return the outline (k, 2) of a run-length encoded mask, whose counts are a list or compressed text."""
    from pycocotools import mask as run_lengths  # only masks need it, and `make gpu-check` may run without it

    if list(encoded["size"]) != list(shape[:2]):
        raise ValueError(f"its mask's size is {encoded['size']}, but the image's is {list(shape[:2])}")
    if isinstance(encoded["counts"], list):
        encoded = run_lengths.frPyObjects(encoded, *shape[:2])
    left, top, width, height = map(int, run_lengths.toBbox(encoded))
    with quietly():  # pycocotools calls NumPy in a deprecated way
        mask = run_lengths.decode(encoded)[top : top + height, left : left + width]
    if np.count_nonzero(mask) != run_lengths.area(encoded):
        raise ValueError("its mask's runs do not fill the image")
    return mask_outline(mask, left, top)


def _outline(record: Record, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the points (k, 2) of an annotation's `segmentation`, or None if it gives no usable outline."""
    parts = record.get("segmentation")
    if isinstance(parts, dict):
        if record.get("iscrowd") and record.get("bbox"):  # a crowd has no angle, so its bbox is enough
            return None
        return _mask_outline(parts, shape)
    if parts and not isinstance(parts[0], list):  # one polygon, without the list round it
        parts = [parts]
    outlines = [parse_points(part, 1) for part in parts or () if part]
    if sum(map(len, outlines)) < 3:
        return None
    return outlines[0] if len(outlines) == 1 else np.vstack(outlines)


def _bbox(record: Record, rotation: float) -> tuple[list[float] | None, list[float] | None]:
    """Return an annotation's `bbox` as (oriented box, None) or (None, xyxy), or (None, None) if it has none."""
    values = parse_numbers(record.get("bbox") or [])
    if not values:
        return None, None
    mode = record.get("bbox_mode", BBOX_XYWH)
    if len(values) == 5 and mode in (BBOX_XYWH, BBOX_XYWHA) and not rotation:
        return [*values[:4], -math.radians(values[4])], None  # Detectron2 turns anticlockwise
    if len(values) != 4 or mode not in (BBOX_XYXY, BBOX_XYWH):
        raise ValueError(f"its bbox is {record['bbox']}, not [x, y, w, h] or Detectron2's [cx, cy, w, h, degrees]")
    if mode == BBOX_XYWH:
        values = [*values[:2], values[0] + values[2], values[1] + values[3]]
    if rotation:
        return rotated_box(values, rotation), None
    return None, values


def _is_corners_of(outline: np.ndarray, xyxy: list[float]) -> bool:
    """Return whether an outline is only the corners of an upright box.

    Converters fill `segmentation` in this way, and it then says nothing about the object's angle.
    """
    left, top, right, bottom = (round(edge, 2) for edge in xyxy)
    corners = {(left, top), (right, top), (right, bottom), (left, bottom)}
    return len(outline) <= 5 and {(round(x, 2), round(y, 2)) for x, y in outline.tolist()} == corners


def _annotation(location: str, record: Record, name: str, shape: tuple[int, ...]) -> Annotation:
    attributes = dict(record["attributes"]) if isinstance(record.get("attributes"), dict) else {}
    (rotation,) = parse_numbers([attributes.pop("rotation", None) or 0])
    box, xyxy = _bbox(record, rotation)
    outline = _outline(record, shape)
    if outline is not None and xyxy and _is_corners_of(outline, xyxy):
        outline = None
    if outline is None and not box:
        if not xyxy:
            raise ValueError("it has neither a bbox nor a segmentation")
        refuse_unknown_shape_fields({**record, **attributes})
    difficult = any(parse_difficult(fields.get(flag)) for fields in (record, attributes) for flag in _DIFFICULT_FLAGS)
    area = float(record["area"]) if record.get("area") else None
    return Annotation(location, name, difficult, box, outline, xyxy, area)


def _records_by_image(coco: Coco) -> dict[Any, list[tuple[int, Record]]]:
    """Return each image's annotations by its id, each with its position in the file, counted from 1."""
    if not isinstance(coco.annotations, list):
        raise DiffdetError(f"{coco.path} has no list of annotations; check that it is the annotation file")
    records: dict[Any, list[tuple[int, Record]]] = {key: [] for key in coco.images}
    largest_angle = 0.0
    unit_is_known = False  # from bbox_mode, or because an outline will be checked against the angle
    for number, record in enumerate(coco.annotations, 1):
        with errors_at(f"{coco.path}, annotation {number}"):
            records[record["image_id"]].append((number, record))
            if len(record.get("bbox") or ()) == 5:
                largest_angle = max(largest_angle, abs(float(record["bbox"][4])))
                if record.get("segmentation") or "bbox_mode" in record:
                    unit_is_known = True
    if 0 < largest_angle < math.pi + 0.01 and not unit_is_known:
        raise DiffdetError(
            f"{coco.path}: no bbox has an angle over 3.15, so they may be radians and not Detectron2's degrees; "
            'give each object its corners as "segmentation" and a bbox of four numbers, or "bbox_mode": 4 for degrees'
        )
    return records


def _exhaustive_classes(coco: Coco, entry: Record, sample: Sample) -> frozenset[str] | None:
    """Return the keys of the classes that are fully labelled in an LVIS image, or None for a COCO image.

    LVIS's labellers checked each image for only some classes, and did not always mark every object.
    """
    if "neg_category_ids" not in entry and "not_exhaustive_category_ids" not in entry:
        return None
    with errors_at(f"{coco.path}, image {entry['id']}"):
        absent = {class_key(coco.classes[key]) for key in entry.get("neg_category_ids") or ()}
        partial = {class_key(coco.classes[key]) for key in entry.get("not_exhaustive_category_ids") or ()}
    return frozenset((absent | set(map(class_key, sample.names))) - partial)


def read(path: Path, request: DatasetRequest) -> list[Sample]:
    coco = Coco(path)
    split = path.stem.rpartition("_")[2]  # instances_val2017.json goes with val2017/
    images = find_listed(path, list(coco.images.values()), request.images, split)
    records = _records_by_image(coco)
    samples = []
    for entry, image in zip(coco.image_entries, images, strict=True):
        shape = open_image(image).shape
        check_size(f"{path}, for {image.name},", entry.get("width"), entry.get("height"), shape)
        annotations = []
        for number, record in records[entry["id"]]:
            location = f"{path}, annotation {number}"
            with errors_at(location):
                annotations.append(_annotation(location, record, coco.classes[record["category_id"]], shape))
        sample = make_sample(image, shape, annotations)
        exhaustive = _exhaustive_classes(coco, entry, sample)
        samples.append(replace(sample, exhaustive_classes=exhaustive, image_id=entry["id"], class_ids=coco.classes))
    return samples
