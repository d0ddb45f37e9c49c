"""COCO's own protocol for upright boxes, through pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..data.formats import coco_records
from ..data.labels import Sample
from ..data.results import Detections
from ..geometry.boxes import to_xyxy

_FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def _index(annotations: list[dict[str, Any]], images: int, classes: int) -> COCO:
    for number, record in enumerate(annotations, 1):
        record.update(id=number, area=record.get("area") or record["bbox"][2] * record["bbox"][3], segmentation=None)
    coco = COCO()
    coco.dataset = {"images": [{"id": i} for i in range(images)], "categories": [{"id": i} for i in range(classes)]}
    coco.dataset["annotations"] = annotations
    coco.createIndex()
    return coco


def coco_figures(samples: Sequence[Sample], results: Sequence[Detections]) -> dict[str, float | None]:
    """In percent; None for a size class without objects. Difficult objects count as crowds, which COCO ignores."""
    classes, truth = results[0].classes, []
    for image, sample in enumerate(samples):
        areas = [None] * len(sample.boxes) if sample.areas is None else sample.areas.tolist()
        edges = to_xyxy(sample.boxes).tolist()
        for (x, y, right, bottom), label, hard, area in zip(
            edges, sample.labels(classes), sample.difficult, areas, strict=True
        ):
            if label >= 0:
                box = [x, y, right - x, bottom - y]
                truth.append({"image_id": image, "category_id": label, "bbox": box, "iscrowd": int(hard), "area": area})
    found: list[dict[str, Any]] = []
    for image, result in enumerate(results):
        found += coco_records(image, result, range(len(classes)))
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(*(_index(records, len(samples), len(classes)) for records in (truth, found)), "bbox")
        evaluation.evaluate()
        exhaustive = [sample.exhaustive(classes) for sample in samples]
        for matched in filter(None, evaluation.evalImgs):
            if not exhaustive[matched["image_id"]][matched["category_id"]]:  # LVIS's rule
                matched["dtIgnore"] |= matched["dtMatches"] == 0
        evaluation.accumulate()
        evaluation.summarize()
    return {name: 100 * float(x) if x >= 0 else None for name, x in zip(_FIGURES, evaluation.stats, strict=True)}
