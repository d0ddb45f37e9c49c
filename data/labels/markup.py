"""XML label files: DIOR-R, HRSC2016, roLabelImg, SSDD and PASCAL VOC."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ...errors import DiffdetError
from ...geometry.boxes import from_corners, from_hulls
from ..files import read_bytes
from .sample import Labelled, difficulty, numbers

_CORNERS = (
    [f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"],
    [f"{axis}{corner}" for corner in "1234" for axis in "xy"],
)
# Both give radians, clockwise on screen.
_CENTRES = (["cx", "cy", "w", "h", "angle"], ["mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang"])
_UPRIGHT = ["xmin", "ymin", "xmax", "ymax"]


def _box(fields: dict[str, str]) -> Sequence[float]:
    """In the first form that has any field, so that a broken oriented box is never taken for its hull."""
    form = next((form for form in (*_CORNERS, *_CENTRES) if fields.keys() & set(form[:4])), _UPRIGHT)
    if missing := [tag for tag in form if not fields.get(tag)]:
        raise ValueError(f"it has no <{missing[0]}>")
    values = numbers([fields[tag] for tag in form])
    box = (
        from_corners(values)[0]
        if form in _CORNERS
        else values
        if form in _CENTRES
        else from_hulls(np.array([values]))[0]
    )
    if min(box[2:4]) < 0:
        raise ValueError("its size is negative")
    if abs(box[4]) > 2 * np.pi + 0.01:
        raise ValueError(f"its angle, {box[4]:g}, is not in radians")
    return box


def read_xml(path: Path) -> list[Labelled]:
    try:
        root = ElementTree.fromstring(read_bytes(path).lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise DiffdetError(f"{path} is not well-formed XML ({error}); repair it") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag not in ("annotation", "hrsc_image"):
        raise DiffdetError(
            f"{path} is a <{root.tag}>; labels must be an <annotation> or an <HRSC_Image> for each image"
        )
    objects = []
    for number, element in enumerate([*root.iter("object"), *root.iter("hrsc_object")], 1):
        # A VOC object's parts have names and boxes of their own.
        fields = {e.tag: (e.text or "").strip() for child in element if child.tag != "part" for e in child.iter()}
        try:
            if not (name := "ship" if element.tag == "hrsc_object" else fields.get("name")):
                raise ValueError("it has no <name>")
            upright = not any(fields.keys() & set(form[:4]) for form in (*_CORNERS, *_CENTRES))
            objects.append(Labelled(_box(fields), name, difficulty(fields.get("difficult", "")), upright=upright))
        except ValueError as error:
            raise DiffdetError(f"{path}, object {number}: {error}; repair it") from None
    return objects
