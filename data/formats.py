"""Detections in the formats that other tools read: DOTA, YOLO, COCO and GeoJSON."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..geometry.boxes import corners, to_xyxy
from .images import open_image
from .results import Detections

GROUND_FIELDS = ("longitude", "latitude", "length_m", "width_m", "bearing")
_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def safe_name(name: str) -> str:
    """Replace each character that cannot be in a file name or a space-separated field with an underscore."""
    return re.sub(r'[\s/\\:*?"<>|\x00-\x1f]', "_", name)


def dota_lines(image: str, detections: Detections) -> Iterator[tuple[int, str]]:
    """Yield each detection's label, and its line for that class's DOTA Task 1 file."""
    for label, score, outline in zip(
        detections.labels, detections.scores, detections.corners.reshape(-1, 8), strict=True
    ):
        yield label, " ".join([image, f"{score:.5f}", *(f"{x:.2f}" for x in outline)]) + "\n"


def yolo_text(detections: Detections, shape: tuple[int, ...]) -> str:
    """Return a YOLO-OBB label file for an image of `shape` (h, w, ...): each label with its normalised corners."""
    height, width = shape[:2]
    normalised = (detections.corners.astype(float) / (width, height)).reshape(-1, 8)
    rows = zip(detections.labels, normalised, strict=True)
    return "".join(" ".join([str(label), *(f"{x:.7f}" for x in outline)]) + "\n" for label, outline in rows)


def coco_category_ids(classes: Sequence[str]) -> list[int]:
    """Return the official ids if these are COCO's 80 classes, and otherwise 1, 2, 3 and so on."""
    if (len(classes), classes[0], classes[-1]) == (80, "person", "toothbrush"):
        return [number for number in range(1, 91) if number not in _UNUSED_COCO_IDS]
    return list(range(1, len(classes) + 1))


def coco_records(
    image: int | str, detections: Detections, categories: Sequence[int | None]
) -> Iterator[dict[str, Any]]:
    """Yield COCO result records, in which `bbox` is the enclosing upright box and `segmentation` the oriented one.

    `categories` holds the category id of each label. A detection whose id is None is left out.
    """
    xyxy = to_xyxy(detections.boxes.astype(float))
    boxes = np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]).round(2).tolist()
    outlines = detections.corners.astype(float).reshape(-1, 1, 8).round(2).tolist()
    for label, score, box, outline in zip(detections.labels, detections.scores.tolist(), boxes, outlines, strict=True):
        category = categories[label]
        if category is not None:
            yield {
                "image_id": image,
                "category_id": category,
                "bbox": box,
                "segmentation": outline,
                "score": round(score, 5),
            }


def ground_records(path: Path, detections: Detections) -> tuple[np.ndarray, list[dict[str, float]]]:
    """Return the detections' corners (n, 4, 2) as WGS84 longitude and latitude, and each one's `GROUND_FIELDS`."""
    from .maps import measure_boxes, to_wgs84

    scene = open_image(path)  # a georeference refers to the pixels as stored, before any rotation for display
    boxes = detections.boxes.astype(float)
    points = np.concatenate([corners(boxes), boxes[:, None, :2]], 1)
    coordinates = to_wgs84(path, scene.orientation.stored_points(points, scene.shape))
    outlines, centres = coordinates[:, :4], coordinates[:, 4]
    centres[:, 0] = (centres[:, 0] + 180) % 360 - 180
    measurements = measure_boxes(outlines, centres).round(2)
    measurements[:, 2] %= 180  # a bearing may have been rounded up to 180
    rows = np.hstack([centres.round(8), measurements]).tolist()
    return outlines, [dict(zip(GROUND_FIELDS, row, strict=True)) for row in rows]


def geojson(path: Path, detections: Detections) -> Mapping[str, Any]:
    """Return the detections in a georeferenced image as a GeoJSON FeatureCollection in WGS84."""
    from .maps import geojson_geometry

    outlines, records = ground_records(path, detections)
    features = [
        {
            "type": "Feature",
            "geometry": geojson_geometry(outline),
            "properties": {
                "class": detection.name,
                "score": round(detection.score, 5),
                "image": path.name,
                **measurements,
            },
        }
        for detection, outline, measurements in zip(detections, outlines, records, strict=True)
    ]
    return {"type": "FeatureCollection", "features": features}
