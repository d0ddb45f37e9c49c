"""Detections in the forms that other tools read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..geometry.boxes import corners, to_xyxy
from .images import open_image
from .results import Detections

GROUND = ("longitude", "latitude", "length_m", "width_m", "bearing")
_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def word(name: str) -> str:
    """A name as one field of a line, or as part of a file's name."""
    return re.sub(r'[\s/\\:*?"<>|\x00-\x1f]', "_", name)


def dota_lines(image: str, found: Detections) -> Iterator[tuple[int, str]]:
    """Each detection's label, and its line in that class's Task 1 file."""
    for label, score, outline in zip(found.labels, found.scores, found.corners.reshape(-1, 8), strict=True):
        yield label, " ".join([image, f"{score:.5f}", *(f"{x:.2f}" for x in outline)]) + "\n"


def yolo_text(found: Detections, shape: tuple[int, ...]) -> str:
    shares = (found.corners.astype(float) / shape[1::-1]).reshape(-1, 8)
    rows = zip(found.labels, shares, strict=True)
    return "".join(" ".join([str(label), *(f"{x:.7f}" for x in outline)]) + "\n" for label, outline in rows)


def coco_category_ids(classes: Sequence[str]) -> list[int]:
    """COCO's own ids for its 80 classes, and otherwise 1, 2, 3 and so on."""
    if (len(classes), classes[0], classes[-1]) == (80, "person", "toothbrush"):
        return [number for number in range(1, 91) if number not in _UNUSED_COCO_IDS]
    return list(range(1, len(classes) + 1))


def coco_records(image: int | str, found: Detections, categories: Sequence[int | None]) -> Iterator[dict[str, Any]]:
    """`bbox` is the upright hull and `segmentation` the oriented outline. A class without an id is left out."""
    edges = to_xyxy(found.boxes.astype(float))
    boxes = np.hstack([edges[:, :2], edges[:, 2:] - edges[:, :2]]).round(2).tolist()
    outlines = found.corners.astype(float).reshape(-1, 1, 8).round(2).tolist()
    for label, score, box, outline in zip(found.labels, found.scores.tolist(), boxes, outlines, strict=True):
        if (category := categories[label]) is not None:
            yield {
                "image_id": image,
                "category_id": category,
                "bbox": box,
                "segmentation": outline,
                "score": round(score, 5),
            }


def ground_records(path: Path, found: Detections) -> tuple[np.ndarray, list[dict[str, float]]]:
    """Each detection's outline (n, 4, 2) in WGS84, and its centre, sides and bearing under the names in `GROUND`."""
    from .maps import measure, to_wgs84

    scene = open_image(path)  # a georeference is of the pixels as they are stored, whichever way they are shown
    boxes = found.boxes.astype(float)
    points = np.concatenate([corners(boxes), boxes[:, None, :2]], 1)
    places = to_wgs84(path, scene.orientation.stored_points(points, scene.shape))
    outlines, centres = places[:, :4], places[:, 4]
    centres[:, 0] = (centres[:, 0] + 180) % 360 - 180
    measures = measure(outlines, centres).round(2)
    measures[:, 2] %= 180  # rounding may have reached it
    rows = np.hstack([centres.round(8), measures]).tolist()
    return outlines, [dict(zip(GROUND, row, strict=True)) for row in rows]


def geojson(path: Path, found: Detections) -> Mapping[str, Any]:
    """A FeatureCollection in WGS84."""
    from .maps import geometry

    features = [
        {
            "type": "Feature",
            "geometry": geometry(outline),
            "properties": {"class": one.name, "score": round(one.score, 5), "image": path.name, **measures},
        }
        for one, outline, measures in zip(found, *ground_records(path, found), strict=True)
    ]
    return {"type": "FeatureCollection", "features": features}
