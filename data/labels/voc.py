"""PASCAL VOC's XML file for each image, and its kin: DIOR-R, FAIR1M, HRSC2016, roLabelImg, SSDD and CVAT's export."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...errors import DiffdetError
from .annotation import Annotation, check_size
from .fields import class_name, difficulty, naming, numbers, points, refuse_unread_shape, turned
from .markup import Element, read_xml, root_tag, text

_NAMED_CORNERS = [
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
]
# Both give radians, clockwise on screen.
_CENTRE_FORMS = (["cx", "cy", "w", "h", "angle"], ["mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang"])
_EDGE_FORMS = (["xmin", "ymin", "xmax", "ymax"], ["box_xmin", "box_ymin", "box_xmax", "box_ymax"])
# These have names and boxes that are not the object's.
_NOT_FIELDS = ("part", "object", "attributes", "attribute", "actions")


def owns(path: Path) -> bool:
    """Any XML file but CVAT's own and GDAL's sidecar, so that one in an unknown form is refused by name."""
    if path.suffix.lower() != ".xml" or path.name.lower().endswith(".aux.xml"):
        return False
    return root_tag(path) != "annotations"


class _Fields:
    """An object's values by tag, however deep they lie."""

    def __init__(self, element: Element) -> None:
        self.values: dict[str, list[str]] = defaultdict(list)
        for child in element:
            if child.tag not in _NOT_FIELDS:
                for field in child.iter():
                    self.values[field.tag].append(text(field))

    def get(self, tag: str) -> str:
        values = set(self.values.get(tag, [""]))
        if len(values) > 1:
            raise ValueError(f"it has several <{tag}> that differ")
        return values.pop()

    def form(self, *forms: Sequence[str]) -> list[float] | None:
        """The numbers of the first form that has any field, so that a broken oriented box is never passed over."""
        for tags in forms:
            if any(tag in self.values for tag in tags if tag != "angle"):
                missing = [tag for tag in tags if not self.get(tag)]
                if missing:
                    raise ValueError(f"it has no <{missing[0]}>")
                return numbers([self.get(tag) for tag in tags])
        return None


def _outline(fields: _Fields) -> np.ndarray | None:
    numbered = {int(tag[1:]) for tag in fields.values if re.fullmatch(r"[xy]\d{1,6}", tag)}
    first = 0 if 0 in numbered else 1
    count = max(len(numbered), 3 if "polygon" in fields.values else 4)
    corners = fields.form(_NAMED_CORNERS, [f"{axis}{first + n}" for n in range(count) for axis in "xy"])
    if corners:
        return points(corners)
    # FAIR1M's outlines and SSDD's masks. VOC's own <point>, which marks a person, has no text.
    pairs = [pair.split(",") for pair in fields.values.get("point", []) if pair]
    return points(pairs) if pairs else None


def _attributes(element: Element) -> dict[str, str]:
    """Those that CVAT adds."""
    listed = [*element.iterfind("attributes/attribute"), *element.iterfind("attribute")]
    return {own.findtext("name", "").strip().lower(): own.findtext("value", "").strip() for own in listed}


def _annotation(place: str, element: Element, fields: _Fields) -> Annotation:
    name = "ship" if element.tag == "hrsc_object" else fields.get("name")
    if fields.get("coordinate").lower() not in ("", "pixel"):
        raise ValueError(f"its coordinates are in {fields.get('coordinate')}, not in pixels")
    attributes = _attributes(element)
    outline, box, hull = _outline(fields), fields.form(*_CENTRE_FORMS), fields.form(*_EDGE_FORMS)
    if box and abs(box[4]) > 2 * math.pi + 0.01:
        raise ValueError(f"its angle, {box[4]:g}, is not in radians")
    (rotation,) = numbers([attributes.pop("rotation", "") or 0])
    if rotation and hull and not box:
        box, hull = turned(hull, rotation), None
    if outline is None and not box:
        if not hull:
            raise ValueError("it has no <bndbox>, <robndbox>, <polygon> or <points> in a form that diffdet reads")
        others = {own.tag: "".join(own.itertext()) for child in element if child.tag != "part" for own in child.iter()}
        refuse_unread_shape({**others, **attributes, **element.attrib})
    difficult = difficulty(fields.get("difficult")) or difficulty(attributes.get("difficult"))
    return Annotation(place, class_name(name), difficult, box, outline, hull)


def read(path: Path, shape: Sequence[int]) -> list[Annotation]:
    root = read_xml(path)
    if root.tag not in ("annotation", "hrsc_image"):
        raise DiffdetError(f"{path} is a <{root.tag}>; an image's labels must be an <annotation> or an <HRSC_Image>")
    width = root.findtext("size/width") or root.findtext("img_sizewidth") or ""
    height = root.findtext("size/height") or root.findtext("img_sizeheight") or ""
    check_size(path, width.strip(), height.strip(), shape)
    for box in root.iter("bndbox", "robndbox", "polygon", "points"):
        if next(box.iterancestors("object", "hrsc_object"), None) is None:
            raise DiffdetError(f"{path}, line {box.sourceline}: its <{box.tag}> is in no <object>; repair it")
    annotations = []
    for number, element in enumerate(root.iter("object", "hrsc_object"), 1):
        place = f"{path}, object {number}"
        with naming(place):
            fields = _Fields(element)
            if fields.get("deleted") != "1":
                annotations.append(_annotation(place, element, fields))
    return annotations
