"""Reads PASCAL VOC's XML files, and their variants from DIOR-R, FAIR1M, HRSC2016, roLabelImg, SSDD and CVAT."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...errors import DiffdetError
from .annotation import Annotation, check_size
from .fields import (
    UnsupportedContentError,
    errors_at,
    parse_class_name,
    parse_difficult,
    parse_numbers,
    parse_points,
    refuse_unknown_shape_fields,
    rotated_box,
)
from .markup import Element, read_xml, root_tag, text

_NAMED_CORNERS = [
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
]
# Both give radians, clockwise on screen.
_ORIENTED_BOX_TAGS = (["cx", "cy", "w", "h", "angle"], ["mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang"])
_XYXY_TAGS = (["xmin", "ymin", "xmax", "ymax"], ["box_xmin", "box_ymin", "box_xmax", "box_ymax"])
# These children of an object hold names and boxes that are not the object's.
_SKIPPED_TAGS = ("part", "object", "attributes", "attribute", "actions")


def can_read(path: Path) -> bool:
    """Return True for any XML file but CVAT's and GDAL's sidecar, so that an unknown one is refused and not skipped."""
    if path.suffix.lower() != ".xml" or path.name.lower().endswith(".aux.xml"):
        return False
    return root_tag(path) != "annotations"


class _Fields:
    """The texts of an object's descendants by tag, at any depth."""

    def __init__(self, element: Element) -> None:
        self.values: dict[str, list[str]] = defaultdict(list)
        for child in element:
            if child.tag not in _SKIPPED_TAGS:
                for field in child.iter():
                    self.values[field.tag].append(text(field))

    def get(self, tag: str) -> str:
        """Return the text of a tag, or "" if the object has none."""
        values = set(self.values.get(tag, [""]))
        if len(values) > 1:
            raise ValueError(f"it has several <{tag}> that differ")
        return values.pop()

    def first_present(self, *tag_lists: Sequence[str]) -> list[float] | None:
        """Return the numbers for the first list of tags of which the object has any, or None.

        A list that is only partly present is an error, so that a broken oriented box is never skipped.
        """
        for tags in tag_lists:
            if any(tag in self.values for tag in tags if tag != "angle"):
                missing = [tag for tag in tags if not self.get(tag)]
                if missing:
                    raise ValueError(f"it has no <{missing[0]}>")
                return parse_numbers([self.get(tag) for tag in tags])
        return None


def _outline(fields: _Fields) -> np.ndarray | None:
    """Return an object's corners or polygon (k, 2), or None if it has neither."""
    numbered = {int(tag[1:]) for tag in fields.values if re.fullmatch(r"[xy]\d{1,6}", tag)}
    first = 0 if 0 in numbered else 1
    count = max(len(numbered), 3 if "polygon" in fields.values else 4)
    corners = fields.first_present(_NAMED_CORNERS, [f"{axis}{first + n}" for n in range(count) for axis in "xy"])
    if corners:
        return parse_points(corners)
    # FAIR1M's outlines and SSDD's masks. VOC's own <point>, which marks a person, has no text.
    pairs = [pair.split(",") for pair in fields.values.get("point", []) if pair]
    return parse_points(pairs) if pairs else None


def _attributes(element: Element) -> dict[str, str]:
    """Return the attributes that CVAT adds to an object, by their name in lower case."""
    listed = [*element.iterfind("attributes/attribute"), *element.iterfind("attribute")]
    return {
        attribute.findtext("name", "").strip().lower(): attribute.findtext("value", "").strip() for attribute in listed
    }


def _annotation(location: str, element: Element, fields: _Fields) -> Annotation:
    name = "ship" if element.tag == "hrsc_object" else fields.get("name")
    if fields.get("coordinate").lower() not in ("", "pixel"):
        raise UnsupportedContentError(f"its coordinates are in {fields.get('coordinate')}, not in pixels")
    attributes = _attributes(element)
    outline = _outline(fields)
    box = fields.first_present(*_ORIENTED_BOX_TAGS)
    xyxy = fields.first_present(*_XYXY_TAGS)
    if box and abs(box[4]) > 2 * math.pi + 0.01:
        raise ValueError(f"its angle, {box[4]:g}, is not in radians")
    (rotation,) = parse_numbers([attributes.pop("rotation", "") or 0])
    if rotation and xyxy and not box:
        box, xyxy = rotated_box(xyxy, rotation), None
    if outline is None and not box:
        if not xyxy:
            raise UnsupportedContentError("it has no <bndbox>, <robndbox>, <polygon> or <points> in a known form")
        descendants = [node for child in element if child.tag != "part" for node in child.iter()]
        others = {node.tag: "".join(node.itertext()) for node in descendants}
        refuse_unknown_shape_fields({**others, **attributes, **element.attrib})
    difficult = parse_difficult(fields.get("difficult")) or parse_difficult(attributes.get("difficult"))
    return Annotation(location, parse_class_name(name), difficult, box, outline, xyxy)


def read(path: Path, shape: Sequence[int]) -> list[Annotation]:
    root = read_xml(path)
    if root.tag not in ("annotation", "hrsc_image"):
        raise DiffdetError(f"{path} is a <{root.tag}>; an image's labels must be an <annotation> or an <HRSC_Image>")
    width = root.findtext("size/width") or root.findtext("img_sizewidth") or ""
    height = root.findtext("size/height") or root.findtext("img_sizeheight") or ""
    check_size(path, width.strip(), height.strip(), shape)
    for box in root.iter("bndbox", "robndbox", "polygon", "points"):
        if next(box.iterancestors("object", "hrsc_object"), None) is None:
            raise DiffdetError(
                f"{path}, line {box.sourceline}: its <{box.tag}> is in no <object>; convert the file to VOC's form"
            )
    annotations = []
    for number, element in enumerate(root.iter("object", "hrsc_object"), 1):
        location = f"{path}, object {number}"
        with errors_at(location):
            fields = _Fields(element)
            if fields.get("deleted") != "1":
                annotations.append(_annotation(location, element, fields))
    return annotations
