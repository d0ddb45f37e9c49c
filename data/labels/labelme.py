"""The JSON file that LabelMe and X-AnyLabeling write for each image."""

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
from .fields import class_name, difficulty, mask_outline, naming, points, refuse_unread_shape

_QUADRILATERALS = ("rotation", "oriented_rectangle", "quadrilateral")


def owns(path: Path) -> bool:
    if path.suffix.lower() != ".json" or path.stat().st_size > MAX_TEXT_BYTES:
        return False
    return re.search(rb'"shapes"\s*:', read_bytes(path)) is not None


def _mask(encoded: str) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as picture:
            return np.asarray(picture.convert("L"))
    except (OSError, Image.DecompressionBombError):
        raise ValueError("its mask is not a readable PNG") from None


def _annotation(place: str, drawn: dict[str, Any]) -> Annotation:
    kind = drawn.get("shape_type") or "polygon"  # the only kind that early versions had
    difficult = difficulty(drawn.get("difficult")) or difficulty((drawn.get("flags") or {}).get("difficult"))
    named = Annotation(place, class_name(drawn["label"]), difficult)
    group = None if drawn.get("group_id") is None else str(drawn["group_id"])
    if kind == "polygon":
        return named._replace(outline=points(drawn["points"]), group=group)
    if kind in _QUADRILATERALS:
        return named._replace(outline=points(drawn["points"], 4))
    if kind not in ("rectangle", "circle", "mask"):
        raise ValueError(f"it is a {kind}, which gives no box")

    corners = points(drawn["points"], 2)
    low, high = corners.min(0), corners.max(0)
    if kind == "mask":
        return named._replace(outline=mask_outline(_mask(drawn["mask"]), *np.floor(low)), group=group)
    if kind == "circle":  # its centre, and a point on it
        radius = math.dist(*corners)
        low, high = corners[0] - radius, corners[0] + radius
    elif (np.minimum(corners - low, high - corners) > 0.5).any():  # four corners that are not upright
        return named._replace(outline=corners)
    refuse_unread_shape({key: value for key, value in drawn.items() if key != "points"})
    return named._replace(hull=[*low, *high])


def read(path: Path, shape: Sequence[int]) -> list[Annotation]:
    with naming(str(path)):
        content = json.loads(read_text(path))
        shapes = list(content["shapes"])
        boxed = {drawn.get("group_id") for drawn in shapes if drawn.get("shape_type") != "point"} - {None}
    check_size(path, content.get("imageWidth"), content.get("imageHeight"), shape)
    annotations = []
    for number, drawn in enumerate(shapes, 1):
        place = f"{path}, shape {number}"
        with naming(place, "repair or remove it"):
            is_keypoint = drawn.get("shape_type") == "point" and drawn.get("group_id") in boxed
            if not is_keypoint:
                annotations.append(_annotation(place, drawn))
    return annotations
