"""Reads the JSON file that LabelMe and X-AnyLabeling write for each image."""

import base64
import io
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..files import MAX_TEXT_BYTES, read_bytes, read_text
from .annotation import Annotation, check_size
from .fields import (
    errors_at,
    mask_outline,
    parse_class_name,
    parse_difficult,
    parse_points,
    refuse_unknown_shape_fields,
)

_QUADRILATERALS = ("rotation", "oriented_rectangle", "quadrilateral")


def can_read(path: Path) -> bool:
    if path.suffix.lower() != ".json" or path.stat().st_size > MAX_TEXT_BYTES:
        return False
    return re.search(rb'"shapes"\s*:', read_bytes(path)) is not None


def _decode_mask(encoded: str) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as picture:
            return np.asarray(picture.convert("L"))
    except (OSError, Image.DecompressionBombError):
        raise ValueError("its mask is not a readable PNG") from None


def _annotation(location: str, record: dict[str, Any]) -> Annotation:
    kind = record.get("shape_type") or "polygon"  # the only kind that early versions had
    difficult = parse_difficult(record.get("difficult")) or parse_difficult(
        (record.get("flags") or {}).get("difficult")
    )
    annotation = Annotation(location, parse_class_name(record["label"]), difficult)
    group = None if record.get("group_id") is None else str(record["group_id"])
    if kind == "polygon":
        return annotation._replace(outline=parse_points(record["points"]), group=group)
    if kind in _QUADRILATERALS:
        return annotation._replace(outline=parse_points(record["points"], 4))
    if kind not in ("rectangle", "circle", "mask"):
        raise ValueError(f"it is a {kind}, which gives no box")

    corners = parse_points(record["points"], 2)
    low, high = corners.min(0), corners.max(0)
    if kind == "mask":
        left, top = np.floor(low)
        return annotation._replace(outline=mask_outline(_decode_mask(record["mask"]), left, top), group=group)
    if kind == "circle":  # given by its centre and a point on its edge
        radius = math.dist(*corners)
        low, high = corners[0] - radius, corners[0] + radius
    elif (np.minimum(corners - low, high - corners) > 0.5).any():  # four corners that are not upright
        return annotation._replace(outline=corners)
    refuse_unknown_shape_fields({key: value for key, value in record.items() if key != "points"})
    return annotation._replace(xyxy=[*low, *high])


def read(path: Path, shape: Sequence[int]) -> list[Annotation]:
    with errors_at(str(path)):
        content = json.loads(read_text(path))
        records = list(content["shapes"])
        object_groups = {record.get("group_id") for record in records if record.get("shape_type") != "point"} - {None}
    check_size(path, content.get("imageWidth"), content.get("imageHeight"), shape)
    annotations = []
    for number, record in enumerate(records, 1):
        location = f"{path}, shape {number}"
        with errors_at(location, "correct or remove it"):
            is_keypoint = record.get("shape_type") == "point" and record.get("group_id") in object_groups
            if not is_keypoint:
                annotations.append(_annotation(location, record))
    return annotations
