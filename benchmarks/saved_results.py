"""Puts the JSON files of `bench` or `report` side by side, and finds where their conditions differ."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..data.files import read_text
from ..errors import DiffdetError, first_line
from .accuracy import METRICS
from .tables import Table

MAX_FILES = 100
_UNKNOWN = "not recorded"


class _Figure(NamedTuple):
    value: float
    is_accuracy: bool = False  # accuracies are compared by their difference, and other figures by their ratio


@dataclass(frozen=True)
class _Saved:
    kind: str  # "bench" or "report"
    figures: dict[str, _Figure]
    settings: dict[str, str]  # what was measured
    machine: dict[str, str]  # what it was measured on


def _as_words(values: dict[str, object]) -> dict[str, str]:
    return {title: _UNKNOWN if value is None else str(value) for title, value in values.items()}


def _short_hash(record: dict[str, Any]) -> str | None:
    digest = (record.get("provenance") or {}).get("model_sha256")
    return digest[:12] if digest else None


def _machine(record: dict[str, Any]) -> dict[str, str]:
    machine, provenance = record["machine"], record.get("provenance", {})
    jetson = machine.get("jetson") or {}
    return _as_words(
        {
            "CPU": machine["cpu"],
            "cores": machine["cores"],
            "usable cores": provenance.get("cores"),
            "threads": provenance.get("threads"),
            "GPU": machine["gpu"] or "none",
            "driver": machine["driver"] or "none",
            "Jetson power mode": jetson.get("power_mode") or "none",
            "system": machine["system"],
            "Python": machine["python"],
            **machine["versions"],
        }
    )


def _read_bench(record: dict[str, Any]) -> _Saved:
    values = {
        "frame, median ms": record["frame"]["median"],
        "frame, p90 ms": record["frame"]["p90"],
        "frame, p99 ms": record["frame"]["p99"],
    }
    for group in ("stages", "other_backends", "peers", "kernels"):
        values |= {f"{name}, ms": timing["median"] for name, timing in record.get(group, {}).items()}
    values |= {f"images a second at batch {batch}": rate for batch, rate in record["images_per_second"].items()}
    values |= {
        "first detection, s": record["first_detection_s"],
        "peak host memory, MB": record["peak_host_mb"],
        "GPU memory, MB": record["gpu_in_use_mb"],
    }
    settings = {
        "weights": _short_hash(record),
        **{name: record[name] for name in ("family", "backend", "device", "precision", "steps", "boxes", "ensemble")},
        "image": record.get("image"),
        "image size": "{1} x {0}".format(*record["image_hw"]),
        "canvas": "{1} x {0}".format(*record["canvas_hw"]),
    }
    figures = {name: _Figure(float(value)) for name, value in values.items() if value is not None}
    return _Saved("bench", figures, _as_words(settings), _machine(record))


def _read_report(record: dict[str, Any]) -> _Saved:
    """Read a report. Its first model's rows have no name, so that they line up with those of the other files' first."""
    first, *others = record.get("models", [{}])
    figures = {}
    for point in record["points"]:
        words = [] if point.get("model") == first.get("name") else [point["model"]]
        if point["steps"] is not None:
            words.append("{precision}, steps {steps}, boxes {boxes}, {ensemble}".format(**point))
        setting = ", ".join(words)
        for metric, title in METRICS.items():
            figures[f"{setting}: {title}"] = _Figure(float(point[metric]), is_accuracy=True)
        figures[f"{setting}: median ms"] = _Figure(float(point["latency_ms"]["median"]))
    scored = record["points"][0]["seeds"][0]
    settings = {
        "weights": _short_hash(record),
        **{f"weights of {model['name']}": _short_hash(model) for model in others if model["provenance"]},
        **{name: record[name] for name in ("family", "backend", "device", "dataset", "images", "rule", "seeds")},
        "objects": scored["objects"],
        "classes": ", ".join(sorted(scored["classes"])),
        "scored on upright boxes": first.get("upright"),
        "tiles and levels": record.get("scenes"),
        "timed on": record["timed_on"],
    }
    return _Saved("report", figures, _as_words(settings), _machine(record))


def _read(path: Path) -> _Saved:
    if path.is_dir():
        path = path / "report.json"
    try:
        record = json.loads(read_text(path))
        if isinstance(record, dict) and "frame" in record:
            return _read_bench(record)
        if isinstance(record, dict) and "points" in record:
            return _read_report(record)
    except json.JSONDecodeError as error:
        raise DiffdetError(f"{path} is not JSON ({error}); give a file from 'bench --json' or 'report'") from error
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise DiffdetError(f"{path} is not as bench or report wrote it ({cause}); measure again") from error
    raise DiffdetError(f"{path} holds no timings of bench or report; give a file from 'bench --json' or 'report'")


def _cell(figure: _Figure | None, reference: _Figure | None) -> str:
    if figure is None:
        return "-"
    text = f"{figure.value:.2f}" if figure.is_accuracy or figure.value >= 1 else f"{figure.value:.3f}"
    if reference is None:
        return text
    if figure.is_accuracy:
        return f"{text} ({figure.value - reference.value:+.2f})"
    return f"{text} ({figure.value / reference.value:.2f}x)" if reference.value else text


def _differences(subject: str, names: Sequence[str], facts: Sequence[dict[str, str]], consequence: str) -> Table:
    """Return a table of the facts that differ. One that a file does not record is only named, as it may be equal."""
    rows, unknown = [], []
    for title in dict.fromkeys(title for of_file in facts for title in of_file):
        values = [of_file.get(title, "absent") for of_file in facts]
        if len(set(values) - {_UNKNOWN}) > 1:
            rows.append([title, *values])
        elif _UNKNOWN in values and len(set(values)) > 1:
            unknown.append(title)
    notes = [consequence if rows else f"The recorded {subject} are the same."]
    if unknown:
        notes.append(f"Not recorded in every file: {', '.join(unknown)}.")
    return Table(f"Differences in {subject}", ["", *names], rows, " ".join(filter(None, notes)))


def compare(paths: Sequence[Path]) -> list[Table]:
    """Return tables of the figures, of the settings that differ, and of the hardware and software that differ.

    Raises:
        DiffdetError: unless all `paths` are results of bench, or all of report. A report's folder stands for its JSON.
    """
    if not 2 <= len(paths) <= MAX_FILES:
        raise DiffdetError(f"compare takes from 2 to {MAX_FILES} files, not {len(paths)}")
    files, names = [_read(path) for path in paths], [str(path) for path in paths]
    first = files[0]
    for name, file in zip(names, files, strict=True):
        if file.kind != first.kind:
            raise DiffdetError(
                f"{names[0]} is from {first.kind} but {name} is from {file.kind}; give files of one kind"
            )
    rows = []
    for title in dict.fromkeys(title for file in files for title in file.figures):
        reference = first.figures.get(title)
        rows.append([title, _cell(reference, None), *(_cell(file.figures.get(title), reference) for file in files[1:])])
    note = f"In brackets is the ratio to {names[0]}" + ("." if first.kind == "bench" else ", or for AP the difference.")
    return [
        Table(f"Results of {first.kind}", ["", *names], rows, note),
        _differences(
            "settings", names, [file.settings for file in files], "So the files did not measure the same work."
        ),
        _differences("hardware and software", names, [file.machine for file in files], ""),
    ]
