"""Stores a measured choice in a bundle's manifest, for `eval --save-default` and `report --save-default`."""

from dataclasses import replace
from pathlib import Path

from ..engine.bundle import Bundle
from ..errors import DiffdetError
from .report.results import Point


def check_writable(model: Path | None) -> None:
    """Refuse a model whose manifest cannot be changed. Call it before measuring."""
    bundle = Bundle.open(model)
    if not bundle.writable:
        raise DiffdetError(f"{bundle.path} cannot be changed; copy that folder, and give the copy as --model")


def save_score(model: Path, score: float) -> float:
    """Make `score` the bundle's default threshold, and return the default that it replaces."""
    bundle = Bundle.open(model)
    replace(bundle.manifest, score=score).write(bundle.path)
    return bundle.manifest.score


def save_setting(point: Point) -> None:
    """Make a report's point its bundle's default. The precision holds only for the back end that was measured."""
    assert point.setting and point.method.backend
    bundle = Bundle.open(point.method.path)
    precision, steps, boxes, ensemble = point.setting
    precisions = {**bundle.manifest.precisions, point.method.backend: precision}
    saved = replace(
        bundle.manifest, steps=steps, boxes=boxes, fixed_boxes=True, ensemble=ensemble, precisions=precisions
    )
    saved.write(bundle.path)
