"""The report as one HTML page that needs no other file, script or host, and its text as Markdown."""

from collections.abc import Mapping

from ...data.drawing import encode_image
from ..tables import Table, escape_markdown
from . import html, plots, summary
from .html import tag
from .results import Sweep

_TITLE = "Accuracy against steps, boxes and latency"


def render(sweep: Sweep, svgs: Mapping[str, bytes]) -> bytes:
    """Return the page, given the SVG file of each plot in `plots.CAPTIONS`."""
    parts = [tag("div", *(tag("div", sentence) for sentence in summary.answers(sweep)), css="answer")]
    parts += [tag("p", sentence, css="warning") for sentence in summary.warnings(sweep)]

    pictures = {name: html.figure(svg, "svg+xml", plots.CAPTIONS[name]) for name, svg in svgs.items()}
    narrow = [pictures.pop(name) for name in plots.ONE_COLUMN]
    parts += [tag("h2", "Plots"), tag("div", tag("div", *narrow, css="grid"), *pictures.values(), css="plots")]

    for table in summary.tables(sweep):
        parts += [tag("h2", table.title), html.table(table.heading, table.rows), tag("p", table.note)]

    parts.append(tag("h2", "By class"))
    best = sweep.best()
    for point in sweep.points:
        table = summary.classes_table(sweep, point)
        parts.append(html.details(table.title, html.table(table.heading, table.rows), is_open=point is best))

    steps = [html.figure(encode_image(step, ".jpg"), "jpeg", f"step {n}") for n, step in enumerate(sweep.refinement, 1)]
    parts += [
        tag("h2", "One image, step by step"),
        tag("p", f"What each step of {sweep.methods[0].name} detects by itself, above the model's default score."),
        tag("div", *steps, css="grid"),
        tag("h2", "How this was measured"),
        html.facts(summary.facts(sweep)),
    ]
    return html.page(_TITLE, parts)


def markdown(sweep: Sweep) -> bytes:
    """Return the page's sentences and tables, to paste into a README or an issue."""
    sentences = [escape_markdown(sentence) for sentence in (*summary.answers(sweep), *summary.warnings(sweep))]
    tables = [
        *summary.tables(sweep),
        Table("How this was measured", ["", ""], summary.facts(sweep)),
        *(summary.classes_table(sweep, point) for point in sweep.points),
    ]
    blocks = [f"# {_TITLE}", *sentences, *(table.markdown() for table in tables)]
    return ("\n\n".join(blocks) + "\n").encode(errors="replace")
