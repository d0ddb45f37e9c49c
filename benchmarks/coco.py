"""COCO's own protocol for upright boxes, through pycocotools."""

import io
from collections.abc import Iterator, Sequence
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
    """Number the annotations, and return them as a pycocotools dataset."""
    for number, record in enumerate(annotations, 1):
        record.update(id=number, area=record.get("area") or record["bbox"][2] * record["bbox"][3], segmentation=None)
    coco = COCO()
    coco.dataset = {"images": [{"id": i} for i in range(images)], "categories": [{"id": i} for i in range(classes)]}
    coco.dataset["annotations"] = annotations
    coco.createIndex()
    return coco


def _annotations(image: int, sample: Sample, classes: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """Yield one image's objects as COCO annotations. Difficult objects become crowds, which COCO ignores."""
    labels = sample.labels(classes)
    for index, (left, top, right, bottom) in enumerate(to_xyxy(sample.boxes).tolist()):
        if labels[index] >= 0:
            yield {
                "image_id": image,
                "category_id": labels[index],
                "bbox": [left, top, right - left, bottom - top],
                "iscrowd": int(sample.difficult[index]),
                "area": None if sample.areas is None else float(sample.areas[index]),
            }


def coco_figures(samples: Sequence[Sample], results: Sequence[Detections]) -> dict[str, float | None]:
    """Return COCO's twelve figures in percent, with None for a size class that has no objects."""
    classes = results[0].classes
    labelled: list[dict[str, Any]] = []
    detected: list[dict[str, Any]] = []
    for image, (sample, detections) in enumerate(zip(samples, results, strict=True)):
        labelled += _annotations(image, sample, classes)
        detected += coco_records(image, detections, range(len(classes)))
    with redirect_stdout(io.StringIO()):
        counts = len(samples), len(classes)
        evaluation = COCOeval(_index(labelled, *counts), _index(detected, *counts), "bbox")
        evaluation.evaluate()
        exhaustive = [sample.exhaustive(classes) for sample in samples]
        for matched in filter(None, evaluation.evalImgs):
            # LVIS's rule: where a class is not labelled exhaustively, unmatched detections are ignored.
            if not exhaustive[matched["image_id"]][matched["category_id"]]:
                matched["dtIgnore"] |= matched["dtMatches"] == 0
        evaluation.accumulate()
        evaluation.summarize()
    return {name: 100 * float(x) if x >= 0 else None for name, x in zip(_FIGURES, evaluation.stats, strict=True)}
