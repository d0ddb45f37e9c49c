"""Writes a sweep's page, plots, tables, CSV and JSON."""

import csv
import io
from dataclasses import asdict
from pathlib import Path

from ...data.ownership import OwnedFiles
from ..accuracy import METRICS
from . import figures, latex, page, plots, summary
from .results import Method, Point, Setting, Sweep

PAGE, RESULTS, TABLE, MARKDOWN = "report.html", "report.json", "report.csv", "report.md"
NAMES = (
    *(PAGE, RESULTS, TABLE, MARKDOWN, "table-steps.tex", "table-boxes.tex"),
    *(f"accuracy-{plot}.{kind}" for plot in plots.CAPTIONS for kind in figures.FORMATS),
)


def _as_text(cell: str) -> str:
    """Quote a cell that starts like a formula, which a spreadsheet would run."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _setting(point: Point) -> dict[str, object]:
    return point.setting._asdict() if point.setting else dict.fromkeys(Setting._fields)


def _means(point: Point, name: str | None = None) -> dict[str, float | None]:
    means: dict[str, float | None] = {}
    for metric in METRICS:
        means[metric] = point.mean(metric, name)
        means[f"{metric}_std"] = point.deviation(metric, name)
    return means


def _intervals(point: Point, name: str | None = None) -> dict[str, float]:
    ends = {}
    for metric in METRICS:
        _, ends[f"{metric}_low"], ends[f"{metric}_high"] = point.interval(metric, name)
    return ends


def _csv_row(sweep: Sweep, point: Point, name: str | None, objects: int) -> dict[str, object]:
    gain = None if name else sweep.gain(point, sweep.metric)
    row = {
        **_setting(point),
        "class": _as_text(name or ""),
        "objects": objects,
        **_means(point, name),
        "median_ms": point.latency.median,
        "p90_ms": point.latency.p90 if point.setting else None,
        "pareto": int(point in sweep.front),
        "model": _as_text(point.method.name),
        **_intervals(point, name),
        **dict(zip(("gain", "gain_low", "gain_high"), gain or (None, None, None), strict=True)),
        "p10_ms": point.latency.p10,
        "timings": point.latency.runs,
    }
    return {column: round(value, 3) if isinstance(value, float) else value for column, value in row.items()}


def _csv(sweep: Sweep) -> bytes:
    """Return the CSV file. Each setting has a row for the mean, whose class is empty, and one for each class."""
    rows = []
    for point in sweep.points:
        scored = point.seeds[0]
        rows.append(_csv_row(sweep, point, None, scored.mean.objects))
        rows += [_csv_row(sweep, point, name, of_class.objects) for name, of_class in scored.classes.items()]
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode(errors="replace")


def _point_json(sweep: Sweep, point: Point) -> dict[str, object]:
    baseline, gains = sweep.baseline(point), None
    if baseline:
        differences = {metric: point.minus(baseline, metric) for metric in METRICS}
        gains = {metric: {**gain._asdict(), "real": sweep.is_real(gain)} for metric, gain in differences.items()}
    return {
        "model": point.method.name,
        **_setting(point),
        **_means(point),
        **_intervals(point),
        "gain": gains,
        "latency_ms": asdict(point.latency) if point.setting else {"median": point.latency.median, "runs": 0},
        "pareto": point in sweep.front,
        "seeds": [seed.to_json() for seed in point.seeds],
    }


def _method_json(sweep: Sweep, method: Method) -> dict[str, object]:
    best = sweep.best(method)
    return {
        **asdict(method),
        "classes": sorted(method.classes),
        "like_for_like": method.is_like(sweep.methods[0]),
        "best": best and _setting(best),
    }


def _json(sweep: Sweep) -> dict[str, object]:
    """Return report.json, whose top level describes the first model, and "models" describes each."""
    first, best = sweep.methods[0], sweep.best()
    about_first = ("family", "backend", "device", "unknown", "timed_on", "provenance")
    about_sweep = ("dataset", "folder", "images", "rule", "seeds", "scenes", "metric", "budget_ms", "machine")
    return {
        "model": first.path,
        **{name: value for name, value in asdict(first).items() if name in about_first},
        **{name: getattr(sweep, name) for name in about_sweep},
        "best": best and _setting(best),
        "best_model": best and best.method.name,
        "warnings": summary.warnings(sweep),
        "models": [_method_json(sweep, method) for method in sweep.methods],
        "points": [_point_json(sweep, point) for point in sweep.points],
    }


def write(sweep: Sweep, owner: OwnedFiles, folder: Path) -> None:
    """Write the files in `NAMES`, which the caller has checked with `owner`."""
    owner.write_json(folder / RESULTS, _json(sweep))
    owner.write_bytes(folder / TABLE, _csv(sweep))
    owner.write_bytes(folder / MARKDOWN, page.markdown(sweep))
    for axis in ("steps", "boxes"):
        owner.write_bytes(folder / f"table-{axis}.tex", latex.table(sweep, axis).encode())
    svgs = {}
    for name, figure in plots.draw(sweep).items():
        saved = {kind: figures.save(figure, kind) for kind in figures.FORMATS}
        svgs[name] = saved["svg"]
        for kind, content in saved.items():
            owner.write_bytes(folder / f"accuracy-{name}.{kind}", content)
    owner.write_bytes(folder / PAGE, page.render(sweep, svgs))
