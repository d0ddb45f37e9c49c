"""CVAT's own XML file, "CVAT for images", which holds a whole task or project."""

import math
from pathlib import Path

import numpy as np

from ...errors import DiffdetError
from ..images import open_image
from .annotation import Annotation, check_size, make_sample
from .fields import class_name, difficulty, mask_outline, naming, numbers, points, refuse_unread_shape, turned
from .layout import Request, find_listed
from .markup import Element, read_xml, root_tag, text
from .sample import Sample


def owns(path: Path) -> bool:
    return path.is_file() and root_tag(path) == "annotations"


def _numbers(element: Element, *names: str) -> list[float]:
    return numbers([element.attrib[name] for name in names])


def _mask(element: Element, shape: tuple[int, ...]) -> np.ndarray:
    """Runs of background and of object in turn, along the rows of the mask's own box."""
    left, top, width, height = map(int, _numbers(element, "left", "top", "width", "height"))
    runs = [int(run) for run in element.attrib["rle"].split(",")]
    if sum(runs) != width * height or width > shape[1] + 1 or height > shape[0] + 1:
        raise ValueError("its mask does not fit its box or the image")
    values = (np.arange(len(runs)) % 2).astype(np.uint8)
    return mask_outline(np.repeat(values, runs).reshape(height, width), left, top)


def _annotation(place: str, element: Element, shape: tuple[int, ...]) -> Annotation:
    attributes = {own.get("name", "").lower(): text(own) for own in element.iterfind("attribute")}
    named = Annotation(place, class_name(element.get("label")), difficulty(attributes.get("difficult")))
    group = int(element.get("group_id") or 0) or None
    (rotation,) = numbers([element.get("rotation") or 0])
    if element.tag == "box":
        edges = _numbers(element, "xtl", "ytl", "xbr", "ybr")
        if rotation:
            return named._replace(box=turned(edges, rotation))
        refuse_unread_shape(attributes)
        return named._replace(hull=edges)
    if element.tag == "ellipse":
        x, y, half_width, half_height = _numbers(element, "cx", "cy", "rx", "ry")
        return named._replace(box=[x, y, 2 * half_width, 2 * half_height, math.radians(rotation)])
    if element.tag == "polygon":
        outline = points([pair.split(",") for pair in element.attrib["points"].split(";")])
        return named._replace(outline=outline, group=group)
    if element.tag == "mask":
        return named._replace(outline=_mask(element, shape), group=group)
    raise ValueError(f"it is a <{element.tag}>, which gives no box")


def _sample(path: Path, entry: Element, image: Path) -> Sample:
    shape, annotations = open_image(image).shape, []
    check_size(f"{path}, for {image.name},", entry.get("width"), entry.get("height"), shape)
    for element in entry:
        if element.tag != "tag":  # which describes the whole image
            place = f"{path}, line {element.sourceline}"
            with naming(place, "repair or remove it"):
                annotations.append(_annotation(place, element, shape))
    return make_sample(image, shape, annotations)


def read(path: Path, request: Request) -> list[Sample]:
    root = read_xml(path)
    if root.find("track") is not None:
        raise DiffdetError(f"{path} holds tracks; export the task as 'CVAT for images'")
    subsets: dict[str, list[Element]] = {}
    for entry in root.iter("image"):
        subsets.setdefault(entry.get("subset", ""), []).append(entry)
    # A task is one subset, whatever its name; a project may have several.
    chosen = request.choose(path, subsets) if len(subsets) > 1 or request.strict else None
    samples = []
    for subset in [chosen] if chosen else list(subsets) or [""]:
        entries = subsets.get(subset, [])
        with naming(str(path)):
            names = [entry.attrib["name"].replace("\\", "/") for entry in entries]
        images = find_listed(path, names, request.images, subset)
        samples += [_sample(path, entry, image) for entry, image in zip(entries, images, strict=True)]
    return samples
