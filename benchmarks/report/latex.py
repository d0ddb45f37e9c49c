"""The steps and boxes tables as LaTeX, in the form of Table 8 in the DiffusionDet paper."""

import itertools
import re
import unicodedata

from ...errors import plural
from ..accuracy import METRICS
from .results import Method, Point, Sweep
from .series import Axis, Series, along
from .summary import baseline_words

_SYMBOLS = {
    **{symbol: "\\" + symbol for symbol in "#$%&_{}"},
    **{symbol: "{" + symbol + "}" for symbol in "[]*"},  # after a row's end, [ and * would be read as its arguments
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': "''",
}
_LETTERS = "ßæÆøØœŒłŁı"
_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"  # those that LaTeX's default fonts can set
_COLUMN_LETTERS = 60  # of \footnotesize, in one column of a two-column paper


def _escape_letter(letter: str) -> str:
    if letter in _SYMBOLS:
        return _SYMBOLS[letter]
    parts = unicodedata.normalize("NFD", letter)
    is_accented = letter <= "\u017f" and len(parts) == 2 and parts[0].isascii() and parts[1] in _ACCENTS
    if " " <= letter <= "~" or letter in _LETTERS or is_accented:
        return letter
    return f"U+{ord(letter):04X}"


def escape(text: str) -> str:
    """Escape text for pdfLaTeX. A letter that its default fonts lack becomes its code point."""
    letters = unicodedata.normalize("NFC", " ".join(text.split()))
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_letter, letters)))  # two hyphens would become a dash


def _name(sweep: Sweep, method: Method) -> str:
    return escape(method.name) + ("" if method.is_like(sweep.methods[0]) else r"$^\dagger$")


def _cell(sweep: Sweep, point: Point | None) -> str:
    if point is None:
        return "--"
    value, gain = f"{point.mean(sweep.metric):.2f}", sweep.gain(point, sweep.metric)
    if gain is None:
        return value
    star = "^*" if sweep.is_real(gain) else ""
    return f"{value} (${gain.value:+.2f}{star}$)"


def _model_rows(sweep: Sweep, axis: Axis, group: list[Series], values: list[int], name: str) -> list[list[str]]:
    """As in the paper, the row without an ensemble comes first, and what a row repeats is left blank."""
    rows: list[list[str]] = []
    for held, pair in itertools.groupby(sorted(group, key=lambda s: (s.held, s.ensemble == "all")), lambda s: s.held):
        for number, series in enumerate(pair):
            has_steps = any(point.setting and point.setting.steps > 1 for point in series.points.values())
            ensemble = r"\checkmark" if series.ensemble == "all" and has_steps else ""
            cells = [_cell(sweep, series.points.get(value)) for value in values]
            rows.append(["" if rows else name, "" if number else str(held), ensemble, *cells])
    return rows


def _caption(sweep: Sweep, axis: Axis) -> str:
    title = "Iterative evaluation" if axis == "steps" else "Number of boxes"
    seeds = f", the mean of {len(sweep.seeds)} seeds" if len(sweep.seeds) > 1 else ""
    images = plural(sweep.images, "image")
    caption = (
        rf"\textbf{{{title}.}} {METRICS[sweep.metric]} on {escape(sweep.dataset)} ({images}){seeds}. "
        rf"[E] pools all steps before NMS. In parentheses is the difference from {baseline_words(sweep)} with the same "
        r"boxes; $^*$ marks one whose paired 95\% bootstrap interval excludes zero."
    )
    if not all(method.is_like(sweep.methods[0]) for method in sweep.methods):
        caption += r" $^\dagger$Scored on other classes or another kind of box than the first method."
    return caption


def table(sweep: Sweep, axis: Axis) -> str:
    """Return a float to `\\input` into a document, with a column for each number of steps or of boxes."""
    all_series = along(sweep, axis)
    values = sorted({value for series in all_series for value in series.points})
    titles = [f"step {value}" if axis == "steps" else f"{value} boxes" for value in values]
    blocks = [[["method", "boxes" if axis == "steps" else "steps", "[E]", *titles]]]
    names_precision = len({series.precision for series in all_series}) > 1
    for (method, precision), group in itertools.groupby(all_series, lambda series: (series.method, series.precision)):
        name = _name(sweep, method) + (f", {precision.upper()}" if names_precision else "")
        blocks.append(_model_rows(sweep, axis, list(group), values, name))
    for point in sweep.points:
        if point.setting is None:
            spanning = rf"\multicolumn{{{len(values)}}}{{c}}{{{_cell(sweep, point)}}}"
            blocks.append([[_name(sweep, point.method), "--", "", spanning]])

    columns_with_gains = len(values) - 1 if axis == "steps" else len(values)
    letters = max(len(row[0]) for block in blocks for row in block) + 12 + 8 * len(values) + 8 * columns_with_gains
    float_name = "table" if letters <= _COLUMN_LETTERS else "table*"
    body = "\n\\midrule\n".join("\n".join(" & ".join(row) + r" \\" for row in block) for block in blocks)
    lines = [
        r"% Needs \usepackage{amssymb,booktabs}.",
        rf"\begin{{{float_name}}}[t]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\begin{{tabular}}{{lcc{'l' * len(values)}}}",
        r"\toprule",
        body,
        r"\bottomrule",
        r"\end{tabular}",
        rf"\caption{{{_caption(sweep, axis)}}}",
        rf"\label{{tab:{axis}}}",
        rf"\end{{{float_name}}}",
    ]
    return "\n".join(lines) + "\n"
