"""From what a label file states of each object to its box. Statements that contradict each other are refused."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ...errors import DiffdetError
from ...geometry.boxes import from_corners, from_xyxy, le90, to_xyxy
from ...geometry.overlap import paired_iou
from .fields import naming, numbers
from .sample import Sample, class_key

# Two statements of one shape may be rounded or drawn apart, so only a gross difference is a contradiction.
_SLACK_PIXELS = 2
_SLACK_SHARE = 0.2  # of the longer side
_LEAST_IOU = 0.5


class Annotation(NamedTuple):
    """One object. It has at least one of `box`, `outline` and `hull`, in pixels; with only `hull` it is upright."""

    place: str  # the file, and the line or object in it
    name: str
    difficult: bool = False
    box: Sequence[float] | None = None  # cx, cy, w, h, angle
    outline: np.ndarray | None = None  # (k, 2), in any order
    hull: Sequence[float] | None = None  # left, top, right, bottom
    area: float | None = None
    group: Hashable = None  # outlines of one class and group are the parts of one object


def check_size(place: object, width: object, height: object, shape: Sequence[int]) -> None:
    """Refuse labels that were drawn on an image of another size. Tools that do not know the size write 0."""
    with naming(f"{place}, the image's size"):
        declared = numbers([width or 0, height or 0])
    if any(side and side != seen for side, seen in zip(declared, shape[1::-1], strict=True)):
        swapped = declared == list(shape[:2])
        remedy = "if the labelling tool ignored its EXIF rotation, remove that tag" if swapped else "use that image"
        sizes = f"{declared[0]:g} x {declared[1]:g}, but it is {shape[1]} x {shape[0]}"
        raise DiffdetError(f"{place} declares an image of {sizes}; {remedy}")


def _join_parts(annotations: Sequence[Annotation]) -> list[Annotation]:
    objects: dict[Hashable, list[Annotation]] = {}
    for number, own in enumerate(annotations):
        objects.setdefault(number if own.group is None else (class_key(own.name), own.group), []).append(own)
    joined = []
    for first, *others in objects.values():
        if others:
            outline = np.vstack([part.outline for part in (first, *others) if part.outline is not None])
            first = first._replace(outline=outline, difficult=any(part.difficult for part in (first, *others)))
        joined.append(first)
    return joined


def _fit(outlines: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The smallest rectangle (n, 5) and the hull (n, 4) round each outline."""
    boxes, quadrilaterals = np.empty((len(outlines), 5)), {}
    for row, outline in enumerate(outlines):
        if len(outline) == 4 or (len(outline) == 5 and (outline[0] == outline[4]).all()):
            quadrilaterals[row] = outline[:4]
        else:
            # OpenCV works in float32, which is too coarse far from the origin.
            (x, y), sides, degrees = cv2.minAreaRect((outline - outline[0]).astype(np.float32))
            boxes[row] = [x + outline[0, 0], y + outline[0, 1], *sides, np.radians(degrees)]
    if quadrilaterals:
        boxes[list(quadrilaterals)] = from_corners(list(quadrilaterals.values()))
    every, starts = np.vstack(outlines), np.cumsum([0, *map(len, outlines[:-1])])
    return boxes, np.hstack([np.minimum.reduceat(every, starts), np.maximum.reduceat(every, starts)])


def _refuse(annotations: Sequence[Annotation], faulty: np.ndarray, fault: str) -> None:
    if faulty.any():
        raise DiffdetError(f"{annotations[int(faulty.argmax())].place}: {fault}; repair it")


def edges_differ(first: np.ndarray, second: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Whether hulls (n, 4) cannot be of the same objects. Many tools clip one of them to the image."""
    first, second = (edges.clip(0, [shape[1], shape[0]] * 2) for edges in (first, second))
    slack = _SLACK_PIXELS + _SLACK_SHARE * (first[:, 2:] - first[:, :2]).max(1)
    return np.abs(first - second).max(1) > slack


def boxes_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether oriented boxes (n, 5) cannot be of the same objects. Hulls would not show a mirrored angle."""
    margin = np.array([0, 0, 2, 2, 0]) * _SLACK_PIXELS
    return paired_iou(first + margin, second + margin) < _LEAST_IOU


def make_sample(image: Path, shape: Sequence[int], annotations: Sequence[Annotation]) -> Sample:
    """An object's box is the oriented box stated, else the smallest rectangle round its outline, else its hull."""
    annotations = _join_parts(annotations)
    if not annotations:
        return Sample.of(image, [])
    has_box = np.array([own.box is not None for own in annotations])
    has_outline = np.array([own.outline is not None for own in annotations])
    has_hull = np.array([own.hull is not None for own in annotations])
    stated_boxes = np.array([(0,) * 5 if own.box is None else own.box for own in annotations], np.float64)
    stated_hulls = np.array([(0,) * 4 if own.hull is None else own.hull for own in annotations], np.float64)
    boxes, edges = from_xyxy(stated_hulls), stated_hulls.copy()
    _refuse(annotations, np.minimum(boxes, stated_boxes)[:, 2:4].min(1) < 0, "its size is negative")

    if has_outline.any():
        boxes[has_outline], edges[has_outline] = _fit([own.outline for own in annotations if own.outline is not None])
    if (has_box & has_outline).any():
        differ = has_box & has_outline & boxes_differ(boxes, stated_boxes)
        _refuse(annotations, differ, "its rotated box contradicts its outline")
    if has_box.any():
        boxes[has_box] = stated_boxes[has_box]
        edges[has_box & ~has_outline] = to_xyxy(boxes[has_box & ~has_outline])
    differ = has_hull & edges_differ(edges, stated_hulls, shape)
    _refuse(annotations, differ, "its upright box contradicts its outline or its rotated box")
    edges[has_hull] = stated_hulls[has_hull]

    outside = np.any((edges[:, 2:] < 0) | (edges[:, :2] > shape[1::-1]), axis=1)
    _refuse(annotations, outside, f"it lies wholly outside {image.name}, which is {shape[1]} x {shape[0]}")
    if 0 < edges.max() < 1.5 < min(shape[:2]):
        raise DiffdetError(f"{annotations[0].place}: the coordinates are shares of the image; write them in pixels")

    areas = [own.area for own in annotations]
    return Sample(
        image,
        le90(boxes),
        tuple(own.name.lower() for own in annotations),
        np.array([own.difficult for own in annotations]),
        areas=None if None in areas else np.array(areas),
        upright=~(has_box | has_outline),
        xyxy=edges,
    )
