"""The report as one HTML page that needs no other file, script or host."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from ...data.drawing import encode
from ..accuracy import METRICS
from .sweep import Point, Sweep

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>diffdet report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1f23; background: #fff; max-width: 72rem; margin: 2rem auto;
  padding: 0 1rem }
h2 { margin-top: 2.2rem } img { max-width: 100% } summary { cursor: pointer } .table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .5rem 0 }
th, td { padding: .2rem .8rem; border-bottom: 1px solid #dde1e6; text-align: right }
th:first-child, td:first-child, .about td { text-align: left }
.answer { background: #eaf3fa; border-left: 4px solid #0072b2; padding: .7rem 1rem }
.steps { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0 }
</style>
"""


def _tag(name: str, text: object, attributes: str = "") -> str:
    """All text passes through here."""
    return f"<{name}{attributes}>{escape(str(text))}</{name}>"


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "") -> str:
    lines = [
        "".join(_tag("th", cell) for cell in heading),
        *("".join(_tag("td", cell) for cell in row) for row in rows),
    ]
    return f'<div class="table {kind}"><table>' + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table></div>"


def _image(content: bytes, kind: str, words: str) -> str:
    return f'<img alt="{escape(words)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def figures(point: Point, name: str | None = None) -> list[str]:
    """Each metric's mean and spread."""
    spreads = {metric: point.spread(metric, name) for metric in METRICS}
    return [f"{point.mean(m, name):.2f}" + ("" if s is None else f" ± {s:.2f}") for m, s in spreads.items()]


def answer(sweep: Sweep, budget_ms: float | None) -> str:
    """The best setting, in a sentence."""
    within = f" within {budget_ms:g} ms" if budget_ms else ""
    point = sweep.best(budget_ms)
    lead = f"Best {METRICS[sweep.metric]}{within}" if point else f"No setting is{within}. The fastest"
    point = point or sweep.front()[0]
    scores = ", ".join(f"{title} {text}" for title, text in zip(METRICS.values(), figures(point), strict=True))
    advice = f"; {sweep.about['advice']}" if sweep.unadvised else ""
    return f"{lead}: {point.setting} ({scores}; {point.latency.median:.1f} ms){advice}"


def _about(sweep: Sweep) -> list[tuple[str, object]]:
    about, machine = sweep.about, sweep.about["machine"]
    rows = [
        ("Model", f"{about['model']} ({about['family']})"),
        ("Dataset and split", f"{about['dataset']}: {about['images']} images in {about['folder']}"),
        ("AP rule", f"{about['rule']}; exact IoU; difficult objects ignored; mAP is the mean over IoU 0.5 to 0.95"),
        ("Seeds", f"{', '.join(map(str, about['seeds']))}; ± and error bars are one standard deviation"),
        ("Upright labels", f"{sweep.points[0].seeds[0].by_hulls} objects were matched by the detections' hulls"),
        ("Ensemble rules", "all: every step is pooled before NMS; last: the last step alone"),
        ("Latency", f"from a decoded image to detections on the host, on {about['timed_on']}"),
        ("Back end", f"{about['backend']} on {about['device']}"),
        ("Hardware", f"{machine['cpu']}, {machine['cores']} cores; {machine['gpu'] or 'no GPU'}"),
        ("Jetson", machine["jetson"]),
        ("Versions", ", ".join(f"{name} {version}" for name, version in machine["versions"].items())),
        ("Not scored, as the model lacks them", ", ".join(f"{name} ({n})" for name, n in about["unknown"].items())),
    ]
    return [row for row in rows if row[1]]


def _classes(point: Point, shown: bool) -> str:
    rows = [(name, own.objects, *figures(point, name)) for name, own in point.seeds[0].classes.items()]
    table = _table(["Class", "Objects", *METRICS.values()], rows)
    return f"<details{' open' * shown}>{_tag('summary', point.setting)}{table}</details>"


def render(sweep: Sweep, plots: Mapping[str, bytes], budget_ms: float | None) -> str:
    front, best = sweep.front(), sweep.best(budget_ms)
    parts = [
        _tag("h1", "Accuracy against steps, boxes and latency"),
        _tag("p", answer(sweep, budget_ms), ' class="answer"'),
    ]
    for name, png in plots.items():
        parts += [_tag("h2", f"Accuracy against {name}"), _image(png, "png", f"accuracy against {name}")]
    heading = ["Precision", "Steps", "Boxes", "Ensemble", *METRICS.values(), "Median ms", "p90 ms", "Pareto front"]
    rows = [
        (*p.setting, *figures(p), f"{p.latency.median:.1f}", f"{p.latency.p90:.1f}", "yes" if p in front else "")
        for p in sweep.points
    ]
    parts += [_tag("h2", "Every setting"), _table(heading, rows)]
    parts += [_tag("h2", "By class"), *(_classes(point, point is (best or front[0])) for point in sweep.points)]
    parts += [_tag("h2", "One image, step by step"), _tag("p", "Each step's own detections, from a score of 0.3.")]
    parts.append('<div class="steps">')
    for number, picture in enumerate(sweep.refinement, 1):
        words = f"step {number}"
        parts.append(f"<figure>{_image(encode(picture, '.jpg'), 'jpeg', words)}{_tag('figcaption', words)}</figure>")
    parts += ["</div>", _tag("h2", "How this was measured"), _table([], _about(sweep), "about")]
    return _HEAD + "\n".join(parts) + "\n</html>\n"
