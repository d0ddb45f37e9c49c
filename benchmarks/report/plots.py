"""The report's plots. A marker's shape tells its series and its fill the ensemble rule, so colour is never needed."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from ..accuracy import METRICS
from ..bootstrap import Interval
from .figures import COLOURS, COLUMN_INCHES, MARKERS, PAGE_INCHES, fix_layout, styled_figure
from .results import Method, Point, Sweep
from .series import Axis, Series, along, describe
from .summary import baseline_words

CAPTIONS = {
    "latency": "Accuracy against median latency. The number beside a point is its steps.",
    "gain": "What more steps gain, with paired 95% intervals. A gain whose bar misses zero is real.",
    "steps": "Accuracy against steps. Bars are 95% intervals of each figure alone, over images and seeds.",
    "boxes": "Accuracy against boxes, with the same intervals.",
}
ONE_COLUMN = ("latency", "gain")
_GREY = "0.35"
_DASHES = (":", "-.", (0, (6, 2, 1, 2, 1, 2)), (0, (8, 3)))  # of result files' levels
_LABEL_OFFSETS = np.array([(0, 7), (-7, 0), (7, 0), (0, -7), (-5, 5), (5, 5), (-5, -5), (5, -5)])  # in points
_LABEL_CLEARANCE = 3  # a label with less room is left out
_KEY_ROW_INCHES, _KEY_LETTER_INCHES, _KEY_HANDLE_INCHES = 0.15, 0.055, 0.5


class _Style(NamedTuple):
    colour: str
    marker: str

    def line(self, xs: Sequence[float], ys: Sequence[float], ensemble: str = "all", label: str = "") -> Line2D:
        line = Line2D(xs, ys, color=self.colour, marker=self.marker, label=label, zorder=3)
        if ensemble == "last":  # it lies beneath, so that the point of one step, which both rules share, is filled
            line.set(linestyle="--", markerfacecolor="white", zorder=2.5)
        return line


class _Lines:
    """The series along one axis with their styles, and the key that explains them."""

    def __init__(self, sweep: Sweep, axis: Axis) -> None:
        self._sweep, self._axis = sweep, axis
        self.series = along(sweep, axis)
        self.result_files = [point for point in sweep.points if point.setting is None]
        labels = [describe(series, axis, sweep) for series in self.series]
        labels += [point.method.name for point in self.result_files]
        styles = map(_Style, itertools.cycle(COLOURS), itertools.cycle(MARKERS))
        self._styles = dict(zip(dict.fromkeys(labels), styles, strict=False))

    def style(self, series: Series) -> _Style:
        return self._styles[describe(series, self._axis, self._sweep)]

    def _label(self, text: str, method: Method) -> str:
        note = "" if method.is_like(self._sweep.methods[0]) else " (not like for like)"
        return textwrap.fill(text + note, 48)

    def result_marker(self, point: Point, xs: Sequence[float], ys: Sequence[float]) -> Line2D:
        label = self._label(f"{point.method.name}, latency as given", point.method)
        line = self._styles[point.method.name].line(xs, ys, label=label)
        line.set(linestyle="none", markersize=6, markeredgecolor="black", markeredgewidth=0.6)
        return line

    def result_level(self, point: Point, axes: Axes, metric: str) -> Line2D:
        dashes = _DASHES[self.result_files.index(point) % len(_DASHES)]
        colour, label = self._styles[point.method.name].colour, self._label(point.method.name, point.method)
        return axes.axhline(point.mean(metric), color=colour, linestyle=dashes, label=label)

    def key(self, shown: Sequence[Series]) -> list[Line2D]:
        labels = {self._label(describe(s, self._axis, self._sweep), s.method): self.style(s) for s in shown}
        handles = [style.line([], [], label=label) for label, style in labels.items()]
        if any(series.ensemble == "last" for series in shown):
            names = {"all": "filled: all steps", "last": "open: last step"}
            rules = sorted({series.ensemble for series in shown})
            handles += [_Style("black", "").line([], [], rule, names[rule]) for rule in rules]
        return handles


def _add_key(figure: Figure, handles: Sequence[Line2D]) -> None:
    """Put the key under the plot, in as many columns as fit, make room for it, and fix the layout."""
    labels = [str(handle.get_label()) for handle in handles]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(1, int(figure.get_figwidth() / (_KEY_HANDLE_INCHES + longest * _KEY_LETTER_INCHES)))
    rows = math.ceil(len(handles) / columns) + sum(label.count("\n") for label in labels)
    # matplotlib leaves out a label that starts with an underscore.
    labels = [f" {label}" if label.startswith("_") else label for label in labels]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, handlelength=3, columnspacing=1.2)
    figure.set_figheight(figure.get_figheight() + rows * _KEY_ROW_INCHES)
    fix_layout(figure)


def _limit_to_percent(axes: Axes) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, 0), min(high, 100))
    for line in axes.lines:
        line.set_clip_on(False)  # a marker at 0 or 100 stays whole


def _draw_intervals(
    axes: Axes, lines: _Lines, curves: Sequence[tuple[Series, dict[int, Interval]]], axis: Axis
) -> None:
    """Values on the axis are evenly spaced, and each series is shifted a little so that its bars can be seen."""
    values = sorted({value for _, intervals in curves for value in intervals})
    for number, (series, intervals) in enumerate(curves):
        shift = (number - (len(curves) - 1) / 2) * min(0.06, 0.5 / len(curves))
        xs = [values.index(value) + shift for value in intervals]
        middles, lows, highs = zip(*intervals.values(), strict=True)
        style = lines.style(series)
        axes.vlines(xs, lows, highs, color=style.colour, linewidth=0.6, alpha=0.7)
        axes.add_line(style.line(xs, middles, series.ensemble))
    axes.set_xticks(range(len(values)), [str(value) for value in values])
    axes.set(xlabel=axis, xlim=(-0.4, len(values) - 0.6))
    axes.grid(False, axis="x")


def _against(sweep: Sweep, axis: Axis) -> Figure:
    lines = _Lines(sweep, axis)
    with styled_figure(PAGE_INCHES, 2.0) as figure:
        for axes, (metric, title) in zip(figure.subplots(1, len(METRICS)), METRICS.items(), strict=True):
            curves = [(s, {value: point.interval(metric) for value, point in s.points.items()}) for s in lines.series]
            _draw_intervals(axes, lines, curves, axis)
            levels = [lines.result_level(point, axes, metric) for point in lines.result_files]
            axes.set_ylabel(title)
            axes.autoscale(axis="y")
            _limit_to_percent(axes)
        _add_key(figure, [*lines.key(lines.series), *levels])
    return figure


def _gain(sweep: Sweep) -> Figure:
    lines, zero = _Lines(sweep, "steps"), Interval(0, 0, 0)
    shown = [series for series in lines.series if len(series.points) > 1] or lines.series
    curves = [(s, {steps: sweep.gain(point, sweep.metric) or zero for steps, point in s.points.items()}) for s in shown]
    with styled_figure(COLUMN_INCHES, 2.3) as figure:
        axes = figure.subplots()
        axes.axhline(0, color="black", linewidth=0.6)
        _draw_intervals(axes, lines, curves, "steps")
        axes.set_ylabel(f"{METRICS[sweep.metric]} gained over {baseline_words(sweep)}")
        _add_key(figure, lines.key(shown))
    return figure


def _label_steps(axes: Axes, series: Sequence[Series], metric: str) -> None:
    """Write each point's steps beside it, in the place that is furthest from the lines and the earlier labels.

    Both ensemble rules take about the same time, so one label serves the pair.
    """

    def position(point: Point) -> np.ndarray:
        """Return where a point is drawn, in typographic points."""
        return np.asarray(axes.transData.transform((point.latency.median, point.mean(metric))) * 72 / axes.figure.dpi)

    taken = []
    for line in series:
        positions = [position(point) for point in line.points.values()]
        taken += positions
        for start, end in itertools.pairwise(positions):
            taken += list(np.linspace(start, end, 30))
    for line in [line for line in series if line.ensemble == "all"] or series:
        for steps, point in line.points.items():
            candidates = position(point) + _LABEL_OFFSETS
            clearances = np.linalg.norm(candidates[:, None] - np.array(taken), axis=2).min(1)
            clearest = clearances.argmax()
            if clearances[clearest] < _LABEL_CLEARANCE:
                continue
            taken.append(candidates[clearest])
            at, offset = (point.latency.median, point.mean(metric)), tuple(_LABEL_OFFSETS[clearest])
            axes.annotate(str(steps), at, offset, textcoords="offset points", fontsize=6, ha="center", va="center")


def _latency(sweep: Sweep) -> Figure:
    lines, metric, first = _Lines(sweep, "steps"), sweep.metric, sweep.methods[0]

    def coordinates(points: Sequence[Point]) -> tuple[list[float], list[float]]:
        return [point.latency.median for point in points], [point.mean(metric) for point in points]

    with styled_figure(COLUMN_INCHES, 2.3) as figure:
        axes, key = figure.subplots(), lines.key(lines.series)
        for series in lines.series:
            axes.add_line(lines.style(series).line(*coordinates(list(series.points.values())), series.ensemble))
        key += [axes.add_line(lines.result_marker(point, *coordinates([point]))) for point in lines.result_files]
        key += axes.step(
            *coordinates(sweep.front), where="post", color="0.82", linewidth=3, zorder=1, label="Pareto front"
        )
        best = sweep.best()
        if best:
            key += axes.plot(
                *coordinates([best]), "ko", fillstyle="none", markersize=8, markeredgewidth=0.6, label="best"
            )
        if sweep.budget_ms:
            key.append(axes.axvline(sweep.budget_ms, color=_GREY, linestyle=":", label="budget for p90"))
        latencies = [*coordinates(sweep.points)[0], *filter(None, [sweep.budget_ms])]
        if max(latencies) > 8 * min(latencies):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(latencies) < 300 * min(latencies) else (1,)))
            axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
        axes.set_xlabel(textwrap.fill(f"median latency in ms ({first.backend}, {first.device})", 44))
        axes.set_ylabel(METRICS[metric])
        axes.margins(0.08, 0.1)
        _limit_to_percent(axes)
        _add_key(figure, key)
        _label_steps(axes, lines.series, metric)
    return figure


def draw(sweep: Sweep) -> dict[str, Figure]:
    """Return the plots, by their names in `CAPTIONS`."""
    return {
        "latency": _latency(sweep),
        "gain": _gain(sweep),
        "steps": _against(sweep, "steps"),
        "boxes": _against(sweep, "boxes"),
    }
