"""COCO's and LVIS's annotation files: upright boxes, outlines, masks, and CVAT's and Detectron2's rotated boxes."""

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
from .fields import class_name, difficulty, mask_outline, naming, numbers, points, refuse_unread_shape, turned
from .layout import Request, find_listed
from .sample import Sample, class_key

MAX_BYTES = 2 << 30  # LVIS's training annotations are 1.1 GB

_FLAGS = ("iscrowd", "ignore", "difficult")
_XYXY, _XYWH, _XYWHA = 0, 1, 4  # Detectron2's values of bbox_mode


def _file_name(image: dict[str, Any]) -> str:
    """LVIS gives only an address, which ends in COCO's folder and the name."""
    name = image.get("file_name") or "/".join(image["coco_url"].split("/")[-2:])
    return name.replace("\\", "/")


class Coco:
    """An annotation file, with its `classes` and the names of its `images` by id."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = json.loads(read_text(path, MAX_BYTES))
            categories = sorted(content["categories"], key=lambda category: category["id"])
            self.classes = {category["id"]: class_name(category["name"]) for category in categories}
            self.roots = {category["id"] for category in categories if category.get("supercategory") == "none"}
            self.entries = list(content.get("images", []))
            self.images = {entry["id"]: _file_name(entry) for entry in self.entries}
            self.annotations = content.get("annotations")
            if len(self.images) < len(self.entries):
                raise ValueError("two images share an id")
            if any(self.classes[category["id"]] != class_name(category["name"]) for category in categories):
                raise ValueError("two categories share an id")
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            raise DiffdetError(f"{path} is not a COCO annotation file ({cause}); repair it") from None


def owns(path: Path) -> bool:
    return path.suffix.lower() == ".json" and path.is_file() and not labelme.owns(path)


def _mask(encoded: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    """Runs down the image's columns, as a list or packed into text."""
    from pycocotools import mask as run_lengths  # only masks need it, and `make gpu-check` may run without it

    if list(encoded["size"]) != list(shape[:2]):
        raise ValueError(f"its mask's size is {encoded['size']}, but the image's is {list(shape[:2])}")
    if isinstance(encoded["counts"], list):
        encoded = run_lengths.frPyObjects(encoded, *shape[:2])
    left, top, width, height = map(int, run_lengths.toBbox(encoded))
    with quietly():  # about how it calls NumPy
        mask = run_lengths.decode(encoded)[top : top + height, left : left + width]
    if np.count_nonzero(mask) != run_lengths.area(encoded):
        raise ValueError("its mask's runs do not fill the image")
    return mask_outline(mask, left, top)


def _outline(record: dict[str, Any], shape: tuple[int, ...]) -> np.ndarray | None:
    parts = record.get("segmentation")
    if isinstance(parts, dict):
        return None if record.get("iscrowd") and record.get("bbox") else _mask(parts, shape)  # a crowd has no angle
    if parts and not isinstance(parts[0], list):  # one polygon, without the list round it
        parts = [parts]
    outlines = [points(part, 1) for part in parts or () if part]
    if sum(map(len, outlines)) < 3:
        return None
    return outlines[0] if len(outlines) == 1 else np.vstack(outlines)


def _bbox(record: dict[str, Any], rotation: float) -> tuple[list[float] | None, list[float] | None]:
    """What `bbox` states: an oriented box, or a hull."""
    values = numbers(record.get("bbox") or [])
    if not values:
        return None, None
    mode = record.get("bbox_mode", _XYWH)
    if len(values) == 5 and mode in (_XYWH, _XYWHA) and not rotation:
        return [*values[:4], -math.radians(values[4])], None  # Detectron2 turns anticlockwise
    if len(values) != 4 or mode not in (_XYXY, _XYWH):
        raise ValueError(f"its bbox is {record['bbox']}, not [x, y, w, h] or Detectron2's [cx, cy, w, h, degrees]")
    if mode == _XYWH:
        values = [*values[:2], values[0] + values[2], values[1] + values[3]]
    return (turned(values, rotation), None) if rotation else (None, values)


def _only_repeats(outline: np.ndarray, hull: list[float]) -> bool:
    """Converters fill `segmentation` with the corners of `bbox`, which says nothing of the angle."""
    left, top, right, bottom = (round(edge, 2) for edge in hull)
    corners = {(left, top), (right, top), (right, bottom), (left, bottom)}
    return len(outline) <= 5 and {(round(x, 2), round(y, 2)) for x, y in outline.tolist()} == corners


def _annotation(place: str, record: dict[str, Any], name: str, shape: tuple[int, ...]) -> Annotation:
    attributes = dict(record["attributes"]) if isinstance(record.get("attributes"), dict) else {}
    (rotation,) = numbers([attributes.pop("rotation", None) or 0])
    box, hull = _bbox(record, rotation)
    outline = _outline(record, shape)
    if outline is not None and hull and _only_repeats(outline, hull):
        outline = None
    if outline is None and not box:
        if not hull:
            raise ValueError("it has neither a bbox nor a segmentation")
        refuse_unread_shape({**record, **attributes})
    difficult = any(difficulty(fields.get(flag)) for fields in (record, attributes) for flag in _FLAGS)
    area = float(record["area"]) if record.get("area") else None
    return Annotation(place, name, difficult, box, outline, hull, area)


def _records_by_image(coco: Coco) -> dict[Any, list[tuple[int, dict[str, Any]]]]:
    if not isinstance(coco.annotations, list):
        raise DiffdetError(f"{coco.path} has no list of annotations; check that it is the annotation file")
    records: dict[Any, list[tuple[int, dict[str, Any]]]] = {key: [] for key in coco.images}
    angles, confirmed = [0.0], False
    for number, record in enumerate(coco.annotations, 1):
        with naming(f"{coco.path}, annotation {number}"):
            records[record["image_id"]].append((number, record))
            if len(record.get("bbox") or ()) == 5:
                angles.append(abs(float(record["bbox"][4])))
                confirmed = confirmed or bool(record.get("segmentation")) or "bbox_mode" in record
    if 0 < max(angles) < math.pi + 0.01 and not confirmed:
        raise DiffdetError(
            f"{coco.path}: no bbox has an angle over 3.15, so they may be radians and not Detectron2's degrees; "
            'give each object its corners as "segmentation" and a bbox of four numbers, or "bbox_mode": 4 for degrees'
        )
    return records


def _exhaustive_classes(coco: Coco, entry: dict[str, Any], sample: Sample) -> frozenset[str] | None:
    """LVIS's labellers looked only for some classes in each image, and did not always mark every object."""
    if "neg_category_ids" not in entry and "not_exhaustive_category_ids" not in entry:
        return None
    with naming(f"{coco.path}, image {entry['id']}"):
        absent = {class_key(coco.classes[key]) for key in entry.get("neg_category_ids") or ()}
        partial = {class_key(coco.classes[key]) for key in entry.get("not_exhaustive_category_ids") or ()}
    return frozenset((absent | set(map(class_key, sample.names))) - partial)


def read(path: Path, request: Request) -> list[Sample]:
    coco = Coco(path)
    split = path.stem.rpartition("_")[2]  # instances_val2017.json goes with val2017/
    images = find_listed(path, list(coco.images.values()), request.images, split)
    records, samples = _records_by_image(coco), []
    for entry, image in zip(coco.entries, images, strict=True):
        shape, annotations = open_image(image).shape, []
        check_size(f"{path}, for {image.name},", entry.get("width"), entry.get("height"), shape)
        for number, record in records[entry["id"]]:
            place = f"{path}, annotation {number}"
            with naming(place):
                annotations.append(_annotation(place, record, coco.classes[record["category_id"]], shape))
        sample = make_sample(image, shape, annotations)
        exhaustive = _exhaustive_classes(coco, entry, sample)
        samples.append(replace(sample, exhaustive_classes=exhaustive, image_id=entry["id"], class_ids=coco.classes))
    return samples
