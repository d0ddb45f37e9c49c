"""Turns what a label file states about each object into a box, and refuses statements that contradict each other."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ...errors import DiffdetError
from ...geometry.boxes import from_corners, from_xyxy, le90, to_xyxy
from ...geometry.overlap import paired_iou
from .fields import errors_at, parse_numbers
from .sample import Sample, class_key

# An object's box and its outline may have been rounded or drawn separately, so only a large difference is refused.
_TOLERANCE_PIXELS = 2
_TOLERANCE_FRACTION = 0.2  # of the longer side
_MIN_IOU = 0.5


class Annotation(NamedTuple):
    """One object as its label file states it, in pixels.

    It has at least one of `box`, `outline` and `xyxy`. An object with only `xyxy` is upright.
    """

    location: str  # the file, and the line or object in it
    name: str
    difficult: bool = False
    box: Sequence[float] | None = None  # cx, cy, w, h, angle
    outline: np.ndarray | None = None  # (k, 2), in any order
    xyxy: Sequence[float] | None = None  # left, top, right, bottom
    area: float | None = None
    group: Hashable = None  # outlines of one class and group are the parts of one object


def check_size(location: Path | str, width: object, height: object, shape: Sequence[int]) -> None:
    """Refuse labels that were drawn on an image of another size. Tools that do not know the size write 0."""
    with errors_at(f"{location}, the image's size"):
        declared_width, declared_height = parse_numbers([width or 0, height or 0])
    actual_height, actual_width = shape[:2]
    if declared_width in (0, actual_width) and declared_height in (0, actual_height):
        return
    swapped = (declared_width, declared_height) == (actual_height, actual_width)
    remedy = "if the labelling tool ignored its EXIF rotation, remove that tag" if swapped else "use that image"
    raise DiffdetError(
        f"{location} declares an image of {declared_width:g} x {declared_height:g}, "
        f"but it is {actual_width} x {actual_height}; {remedy}"
    )


def _join_parts(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Merge the outlines that share a class and a group into one annotation."""
    parts_by_object: dict[Hashable, list[Annotation]] = {}
    for index, annotation in enumerate(annotations):
        key = index if annotation.group is None else (class_key(annotation.name), annotation.group)
        parts_by_object.setdefault(key, []).append(annotation)
    joined = []
    for parts in parts_by_object.values():
        if len(parts) == 1:
            joined.append(parts[0])
        else:
            outline = np.vstack([part.outline for part in parts if part.outline is not None])
            joined.append(parts[0]._replace(outline=outline, difficult=any(part.difficult for part in parts)))
    return joined


def _enclosing_boxes(outlines: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the smallest oriented box (n, 5) and the upright box (n, 4) round each outline."""
    boxes = np.empty((len(outlines), 5))
    quadrilaterals = {}  # by row; they are fitted together, which is faster
    for row, outline in enumerate(outlines):
        if len(outline) == 4 or (len(outline) == 5 and (outline[0] == outline[4]).all()):
            quadrilaterals[row] = outline[:4]
        else:
            # OpenCV works in float32, which is too coarse far from the origin.
            (x, y), sides, degrees = cv2.minAreaRect((outline - outline[0]).astype(np.float32))
            boxes[row] = [x + outline[0, 0], y + outline[0, 1], *sides, np.radians(degrees)]
    if quadrilaterals:
        boxes[list(quadrilaterals)] = from_corners(list(quadrilaterals.values()))
    vertices = np.vstack(outlines)
    starts = np.cumsum([0, *map(len, outlines[:-1])])
    return boxes, np.hstack([np.minimum.reduceat(vertices, starts), np.maximum.reduceat(vertices, starts)])


def _refuse_first(annotations: Sequence[Annotation], faulty: np.ndarray, fault: str) -> None:
    """Raise an error for the first annotation that the mask `faulty` (n,) marks, if there is one."""
    if faulty.any():
        raise DiffdetError(f"{annotations[int(faulty.argmax())].location}: {fault}; correct it")


def xyxy_differ(first: np.ndarray, second: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return, for each pair of upright boxes (n, 4), whether they differ too much to be the same object."""
    height, width = shape[:2]
    limits = [width, height, width, height]
    first, second = first.clip(0, limits), second.clip(0, limits)  # many tools clip only one of them
    tolerance = _TOLERANCE_PIXELS + _TOLERANCE_FRACTION * (first[:, 2:] - first[:, :2]).max(1)
    return np.abs(first - second).max(1) > tolerance


def boxes_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, for each pair of oriented boxes (n, 5), whether they differ too much to be the same object.

    This compares by IoU, because the upright boxes round them would not show a mirrored angle.
    """
    margin = np.array([0, 0, 2, 2, 0]) * _TOLERANCE_PIXELS
    return paired_iou(first + margin, second + margin) < _MIN_IOU


def make_sample(image: Path, shape: Sequence[int], annotations: Sequence[Annotation]) -> Sample:
    """Check the annotations of an image of `shape` (height, width, ...), and return its sample.

    An object's box is its oriented box if it has one, else the smallest box round its outline, else its upright box.
    """
    annotations = _join_parts(annotations)
    if not annotations:
        return Sample.of(image, [])
    has_box = np.array([item.box is not None for item in annotations])
    has_outline = np.array([item.outline is not None for item in annotations])
    has_xyxy = np.array([item.xyxy is not None for item in annotations])
    stated_boxes = np.array([(0,) * 5 if item.box is None else item.box for item in annotations], np.float64)
    stated_xyxy = np.array([(0,) * 4 if item.xyxy is None else item.xyxy for item in annotations], np.float64)
    boxes, xyxy = from_xyxy(stated_xyxy), stated_xyxy.copy()
    _refuse_first(annotations, np.minimum(boxes, stated_boxes)[:, 2:4].min(1) < 0, "its size is negative")

    if has_outline.any():
        outlines = [item.outline for item in annotations if item.outline is not None]
        boxes[has_outline], xyxy[has_outline] = _enclosing_boxes(outlines)
    if (has_box & has_outline).any():
        differ = has_box & has_outline & boxes_differ(boxes, stated_boxes)
        _refuse_first(annotations, differ, "its rotated box contradicts its outline")
    if has_box.any():
        boxes[has_box] = stated_boxes[has_box]
        xyxy[has_box & ~has_outline] = to_xyxy(boxes[has_box & ~has_outline])
    differ = has_xyxy & xyxy_differ(xyxy, stated_xyxy, shape)
    _refuse_first(annotations, differ, "its upright box contradicts its outline or its rotated box")
    xyxy[has_xyxy] = stated_xyxy[has_xyxy]

    height, width = shape[:2]
    outside = np.any((xyxy[:, 2:] < 0) | (xyxy[:, :2] > (width, height)), axis=1)
    _refuse_first(annotations, outside, f"it lies wholly outside {image.name}, which is {width} x {height}")
    if 0 < xyxy.max() < 1.5 and min(height, width) > 1:
        raise DiffdetError(
            f"{annotations[0].location}: the coordinates are fractions of the image's size; write them in pixels"
        )

    areas = [item.area for item in annotations]
    return Sample(
        image,
        le90(boxes),
        tuple(item.name.lower() for item in annotations),
        np.array([item.difficult for item in annotations]),
        areas=None if None in areas else np.array(areas),
        upright=~(has_box | has_outline),
        xyxy=xyxy,
    )
