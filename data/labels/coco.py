"""COCO's annotation files, with upright boxes, four-corner outlines or Detectron2's rotated boxes."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import DiffdetError, first_line
from ...geometry import from_corners
from ..files import read_text
from .sample import Labelled, difficulty, numbers

MAX_BYTES = 2 << 30  # LVIS's training annotations are 1.1 GB


def _box(annotation: dict[str, Any]) -> Sequence[float]:
    values, outlines = numbers(annotation["bbox"]), annotation.get("segmentation")
    if len(values) not in (4, 5) or min(values[2:4]) < 0:
        raise ValueError(f"its bbox is {annotation['bbox']}, not [x, y, w, h] or [cx, cy, w, h, degrees]")
    if len(values) == 5:
        return [*values[:4], -math.radians(values[4])]  # Detectron2 turns anticlockwise
    x, y, w, h = values
    return [x + w / 2, y + h / 2, w, h, 0] if not _is_quadrilateral(outlines) else from_corners(numbers(outlines[0]))[0]  # type: ignore[index]


def _is_quadrilateral(outlines: object) -> bool:
    return isinstance(outlines, list) and len(outlines) == 1 and len(outlines[0]) == 8


class Coco:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = json.loads(read_text(path, MAX_BYTES))
            self.classes = {c["id"]: str(c["name"]) for c in sorted(content["categories"], key=lambda c: c["id"])}
            images, self._annotations = content.get("images", []), list(content.get("annotations", []))
            # LVIS gives only addresses.
            self.images = {
                i["id"]: (i.get("file_name") or i["coco_url"].rpartition("/")[2]).replace("\\", "/") for i in images
            }
            if len(self.images) < len(images):
                raise ValueError("two images share an id")
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            raise DiffdetError(f"{path} is not a COCO annotation file ({cause}); repair it") from None

    def objects(self) -> dict[Any, list[Labelled]]:
        """By image id. Crowds are difficult."""
        found: dict[Any, list[Labelled]] = {image: [] for image in self.images}
        # Where all outlines have four corners they are oriented boxes. Among masks, such an outline is just a mask.
        oriented = all(isinstance(a, dict) and _is_quadrilateral(a.get("segmentation")) for a in self._annotations)
        for number, own in enumerate(self._annotations, 1):
            try:
                hard = any(difficulty(str(own.get(flag) or "")) for flag in ("iscrowd", "ignore", "difficult"))
                box, area = _box(own if oriented else {"bbox": own["bbox"]}), own.get("area") and float(own["area"])
                upright = not oriented and len(own["bbox"]) == 4
                found[own["image_id"]].append(Labelled(box, self.classes[own["category_id"]], hard, area, upright))
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                cause = f"the field or id {error} does not exist" if isinstance(error, KeyError) else error
                raise DiffdetError(f"{self.path}, annotation {number}: {cause}; repair it") from None
        return found
