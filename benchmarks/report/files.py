"""Writes a sweep's page, plots, CSV and JSON."""

import csv
import io
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...data.ownership import Owner
from ..accuracy import METRICS
from . import page, plots
from .sweep import Point, Sweep

PAGE, RESULTS, TABLE = "report.html", "report.json", "report.csv"
NAMES = (PAGE, RESULTS, TABLE, *(f"accuracy-{plot}.png" for plot in ("latency", "steps", "boxes")))


def _text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _figures(point: Point, name: str | None = None) -> dict[str, float | None]:
    return {
        key: value
        for metric in METRICS
        for key, value in ((metric, point.mean(metric, name)), (f"{metric}_std", point.spread(metric, name)))
    }


def _csv(sweep: Sweep) -> bytes:
    """For each setting, a row for the mean, whose class is empty, and one for each class."""
    front = sweep.front()
    rows: list[dict[str, Any]] = [
        {
            **point.setting._asdict(),
            "class": _text(name or ""),
            "objects": own.objects,
            **{key: value and round(value, 3) for key, value in _figures(point, name).items()},
            "median_ms": round(point.latency.median, 3),
            "p90_ms": round(point.latency.p90, 3),
            "pareto": int(point in front),
        }
        for point in sweep.points
        for name, own in [(None, point.seeds[0].mean), *point.seeds[0].classes.items()]
    ]
    writer = csv.DictWriter(file := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode()


def write(sweep: Sweep, owner: Owner, folder: Path, budget_ms: float | None = None) -> None:
    pictures = {"latency": plots.pareto(sweep, budget_ms), **{a: plots.against(sweep, a) for a in ("steps", "boxes")}}
    front, best = sweep.front(), sweep.best(budget_ms)
    points = [
        {
            **point.setting._asdict(),
            **_figures(point),
            "latency_ms": asdict(point.latency),
            "pareto": point in front,
            "seeds": [own.to_json() for own in point.seeds],
        }
        for point in sweep.points
    ]
    choice = {"metric": sweep.metric, "budget_ms": budget_ms, "best": best and best.setting._asdict()}
    owner.write_json(folder / RESULTS, {**sweep.about, **choice, "points": points})
    owner.write_bytes(folder / TABLE, _csv(sweep))
    for name, png in pictures.items():
        owner.write_bytes(folder / f"accuracy-{name}.png", png)
    owner.write_bytes(folder / PAGE, page.render(sweep, pictures, budget_ms).encode(errors="replace"))
