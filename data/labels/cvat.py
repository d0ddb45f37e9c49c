"""Reads the XML format "CVAT for images", in which one file holds a whole task or project."""

import math
from pathlib import Path

import numpy as np

from ...errors import DiffdetError
from ..images import open_image
from .annotation import Annotation, check_size, make_sample
from .fields import (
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
from .markup import Element, read_xml, root_tag, text
from .sample import Sample


def can_read(path: Path) -> bool:
    return path.is_file() and root_tag(path) == "annotations"


def _numeric_attributes(element: Element, *names: str) -> list[float]:
    return parse_numbers([element.attrib[name] for name in names])


def _mask_outline(element: Element, shape: tuple[int, ...]) -> np.ndarray:
    """Return the outline (k, 2) of a <mask>, whose runs of background and object follow the rows of its box."""
    left, top, width, height = map(int, _numeric_attributes(element, "left", "top", "width", "height"))
    runs = [int(run) for run in element.attrib["rle"].split(",")]
    if sum(runs) != width * height or width > shape[1] + 1 or height > shape[0] + 1:
        raise ValueError("its mask does not fit its box or the image")
    values = (np.arange(len(runs)) % 2).astype(np.uint8)
    return mask_outline(np.repeat(values, runs).reshape(height, width), left, top)


def _annotation(location: str, element: Element, shape: tuple[int, ...]) -> Annotation:
    attributes = {attribute.get("name", "").lower(): text(attribute) for attribute in element.iterfind("attribute")}
    annotation = Annotation(
        location, parse_class_name(element.get("label")), parse_difficult(attributes.get("difficult"))
    )
    group = int(element.get("group_id") or 0) or None
    (rotation,) = parse_numbers([element.get("rotation") or 0])
    if element.tag == "box":
        xyxy = _numeric_attributes(element, "xtl", "ytl", "xbr", "ybr")
        if rotation:
            return annotation._replace(box=rotated_box(xyxy, rotation))
        refuse_unknown_shape_fields(attributes)
        return annotation._replace(xyxy=xyxy)
    if element.tag == "ellipse":
        x, y, half_width, half_height = _numeric_attributes(element, "cx", "cy", "rx", "ry")
        return annotation._replace(box=[x, y, 2 * half_width, 2 * half_height, math.radians(rotation)])
    if element.tag == "polygon":
        outline = parse_points([pair.split(",") for pair in element.attrib["points"].split(";")])
        return annotation._replace(outline=outline, group=group)
    if element.tag == "mask":
        return annotation._replace(outline=_mask_outline(element, shape), group=group)
    raise ValueError(f"it is a <{element.tag}>, which gives no box")


def _sample(path: Path, entry: Element, image: Path) -> Sample:
    shape = open_image(image).shape
    check_size(f"{path}, for {image.name},", entry.get("width"), entry.get("height"), shape)
    annotations = []
    for element in entry:
        if element.tag != "tag":  # a <tag> describes the whole image
            location = f"{path}, line {element.sourceline}"
            with errors_at(location, "correct or remove it"):
                annotations.append(_annotation(location, element, shape))
    return make_sample(image, shape, annotations)


def read(path: Path, request: DatasetRequest) -> list[Sample]:
    root = read_xml(path)
    if root.find("track") is not None:
        raise DiffdetError(f"{path} holds tracks; export the task as 'CVAT for images'")
    subsets: dict[str, list[Element]] = {}
    for entry in root.iter("image"):
        subsets.setdefault(entry.get("subset", ""), []).append(entry)
    # A task is one subset, whatever its name; a project may have several.
    wanted = list(subsets) or [""]
    if len(subsets) > 1 or request.strict:
        split = request.choose(path, subsets)
        if split:
            wanted = [split]
    samples = []
    for subset in wanted:
        entries = subsets.get(subset, [])
        with errors_at(str(path)):
            names = [entry.attrib["name"].replace("\\", "/") for entry in entries]
        images = find_listed(path, names, request.images, subset)
        samples += [_sample(path, entry, image) for entry, image in zip(entries, images, strict=True)]
    return samples
