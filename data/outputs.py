"""The folder that `diffdet detect` fills."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import DiffdetError
from .drawing import annotate, write_picture
from .files import check_writable, write_json
from .results import Detections

_ENDINGS = {"json": ".json", "picture": ".detections.jpg"}


class ResultFolder:
    """Names each result after its input's whole path below the inputs' common folder, so none collide."""

    def __init__(self, folder: Path, inputs: Sequence[Path], formats: Sequence[str]) -> None:
        absolute = {path: Path(os.path.abspath(path)) for path in inputs}  # noqa: PTH100  links keep their own names
        root = os.path.commonpath([path.parent for path in absolute.values()])
        self._targets = {
            path: {kind: folder / f"{full.relative_to(root)}{_ENDINGS[kind]}" for kind in formats}
            for path, full in absolute.items()
        }
        sources = {path.resolve() for path in inputs}
        for target in (target for targets in self._targets.values() for target in targets.values()):
            check_writable(target)
            if target.resolve() in sources:
                raise DiffdetError(f"{target} is an input and would be overwritten; choose another --out")

    def write(self, source: Path, image: np.ndarray, found: Detections) -> None:
        targets = self._targets[source]
        if "picture" in targets:
            write_picture(targets["picture"], annotate(image, found))
        if "json" in targets:
            about = {"image": str(source), "width": image.shape[1], "height": image.shape[0]}
            write_json(targets["json"], {**about, "detections": found.to_records()})
