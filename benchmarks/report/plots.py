"""The report's plots, as PNG files."""

import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from ..accuracy import METRICS
from .sweep import Point, Sweep

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # safe for colour blindness
_MARKERS = {"fp32": "o", "fp16": "s", "int8": "^"}


def _png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file := io.BytesIO(), format="png", dpi=110)
    return file.getvalue()


def _draw(axes: Any, xs: Sequence[float], points: Sequence[Point], metric: str, **style: Any) -> None:
    means, spreads = [p.mean(metric) for p in points], [p.spread(metric) or 0 for p in points]
    axes.errorbar(xs, means, spreads, marker=_MARKERS[points[0].setting.precision], capsize=3, markersize=5, **style)


def against(sweep: Sweep, axis: str) -> bytes:
    """Each metric against "steps" or "boxes", with a line for each value of the other settings."""
    other = "boxes" if axis == "steps" else "steps"
    values = sorted({getattr(point.setting, other) for point in sweep.points})
    lines = dict.fromkeys((p.setting.precision, getattr(p.setting, other), p.setting.ensemble) for p in sweep.points)
    figure = Figure((12, 3.9), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, len(METRICS)), METRICS.items(), strict=True):
        for precision, value, rule in lines:
            line = [
                point
                for point in sweep.points
                if (point.setting.precision, getattr(point.setting, other)) == (precision, value)
                and (point.setting.ensemble == rule or point.setting.steps == 1)  # one step serves both rules
            ]
            xs = [getattr(point.setting, axis) for point in line]
            style = {
                "color": _COLOURS[values.index(value) % len(_COLOURS)],
                "linestyle": "-" if rule == "all" else "--",
            }
            _draw(axes, xs, line, metric, label=f"{precision}, {other} {value}, {rule}", **style)
        axes.set(xlabel=axis, ylabel=title, xticks=sorted({getattr(point.setting, axis) for point in sweep.points}))
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right upper", frameon=False, fontsize=8, ncols=1 + len(labels) // 20)
    return _png(figure)


def pareto(sweep: Sweep, budget_ms: float | None) -> bytes:
    figure = Figure((8, 4.6), layout="constrained")
    axes, front, metric = figure.subplots(), sweep.front(), sweep.metric
    counts = sorted({point.setting.steps for point in sweep.points})
    groups = defaultdict(list)
    for point in sweep.points:
        groups[point.setting.precision, point.setting.steps, point.setting.ensemble].append(point)
    for (precision, steps, rule), group in groups.items():
        style = {"color": _COLOURS[counts.index(steps) % len(_COLOURS)], "linestyle": "none"}
        style |= {"markerfacecolor": "white"} if rule == "last" else {}
        _draw(
            axes, [p.latency.median for p in group], group, metric, label=f"{precision}, steps {steps}, {rule}", **style
        )
    xs, ys = [point.latency.median for point in front], [point.mean(metric) for point in front]
    axes.step(xs, ys, where="post", color="0.35", linewidth=1, label="Pareto front (steps x boxes)", zorder=1)
    # Where both rules are on the front, one label serves.
    for words, place in {
        f"{p.setting.steps}x{p.setting.boxes}": xy for p, *xy in zip(front, xs, ys, strict=True)
    }.items():
        axes.annotate(words, (place[0], place[1]), (-5, 9), textcoords="offset points", fontsize=8, ha="right")
    if budget_ms:
        axes.axvline(budget_ms, color="0.35", linestyle=":", label=f"budget, {budget_ms:g} ms")
    axes.set(
        xlabel=f"median latency of a frame, ms ({sweep.about['backend']}, {sweep.about['device']})",
        ylabel=METRICS[metric],
    )
    axes.margins(0.08)
    axes.legend(frameon=False, fontsize=8, loc="lower right")
    return _png(figure)
