"""The plots of the evaluation page, each as a PNG file."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from ..accuracy import METRICS, SCORES, ClassAccuracy, Scorer
from ..report.figures import COLOURS, save, styled_figure
from .mistakes import Confusion

MATRIX_CLASSES = 20
_INCHES, _DPI = (4.2, 2.9), 220
_DASHES = ("-", "--", ":", "-.")


def _shortened(name: str) -> str:
    return name if len(name) <= 22 else name[:21] + "…"


def against_score(scorer: Scorer, best_score: float | None) -> bytes:
    """Plot precision, recall and F1 over all classes against the score threshold."""
    curve = scorer.curve()
    lines = {
        "precision": [counts.precision if counts.hits + counts.false_alarms else np.nan for counts in curve],
        "recall": [counts.recall for counts in curve],
        "F1": [counts.f1 for counts in curve],
    }
    with styled_figure(*_INCHES) as figure:
        axes = figure.subplots()
        for (title, values), colour, dashes in zip(lines.items(), COLOURS, ("--", "-.", "-"), strict=False):
            axes.plot(SCORES, values, dashes, color=colour, label=title, clip_on=False)
        if best_score is not None:
            axes.axvline(best_score, color="0.3", linestyle=":", label=f"best F1, at {best_score:g}")
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="score threshold")
        figure.legend(loc="outside upper center", ncols=4)
    return save(figure, dpi=_DPI)


def precision_recall(scorer: Scorer, classes: Mapping[str, ClassAccuracy]) -> bytes:
    """Plot precision against recall for the classes with the most objects, as many as there are colours."""
    names = sorted(classes, key=lambda name: -classes[name].objects)[: len(COLOURS)]
    with styled_figure(*_INCHES) as figure:
        axes = figure.subplots()
        lines = []
        for number, name in enumerate(names):
            curve = scorer.curve((np.arange(1001) / 1000).tolist(), name)
            points = np.reshape([(counts.recall, counts.precision) for counts in curve if counts.hits], (-1, 2))
            lines += axes.plot(*points.T, _DASHES[number % len(_DASHES)], color=COLOURS[number], clip_on=False)
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="recall", ylabel="precision")
        figure.legend(lines, list(map(_shortened, names)), loc="outside upper center", ncols=3)
    return save(figure, dpi=_DPI)


def by_size(sizes: Mapping[str, ClassAccuracy]) -> bytes:
    """Plot AP for each size class."""
    with styled_figure(*_INCHES) as figure:
        axes = figure.subplots()
        for number, (metric, title) in enumerate(METRICS.items()):
            heights = [getattr(mean, metric) for mean in sizes.values()]
            bars = axes.bar(np.arange(len(sizes)) + 0.27 * (number - 1), heights, 0.26, color=COLOURS[number])
            bars.set_label(title)
            axes.bar_label(bars, fmt="%.0f", fontsize=6)
        axes.set_xticks(range(len(sizes)), [f"{title}\n{mean.objects} labelled" for title, mean in sizes.items()])
        axes.set(ylim=(0, 100), ylabel="AP", xlabel="square root of the object's area, in pixels")
        axes.grid(axis="x", visible=False)
        figure.legend(loc="outside upper center", ncols=3)
    return save(figure, dpi=_DPI)


def confusion_matrix(confusion: Confusion) -> bytes:
    """Plot labelled classes against detected ones. Beyond the most frequent, classes share a row and a column."""
    totals: Counter[str] = Counter()
    for pair, count in confusion.items():
        totals.update({name: count for name in pair if name is not None})
    names = sorted(name for name, _ in totals.most_common(MATRIX_CLASSES))
    titles = list(map(_shortened, names)) + (["(other classes)"] if len(totals) > len(names) else [])
    positions: dict[str | None, int] = {None: len(titles), **{name: index for index, name in enumerate(names)}}
    matrix = np.zeros((len(titles) + 1, len(titles) + 1), int)
    for (labelled, detected), count in confusion.items():
        matrix[positions.get(labelled, len(names)), positions.get(detected, len(names))] += count
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)

    with styled_figure(_INCHES[0], max(_INCHES[1], min(_INCHES[0], 1.2 + 0.3 * len(matrix)))) as figure:
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        size = min(8, 80 / len(matrix))
        for row, column in np.argwhere(matrix).tolist():
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(matrix[row, column]), ha="center", va="center", color=colour, fontsize=size)
        axes.set_xticks(range(len(matrix)), [*titles, "(missed)"], rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(matrix)), [*titles, "(background)"])
        axes.tick_params(labelsize=min(7, size + 1))
        axes.set(xlabel="detected as", ylabel="labelled as")
        axes.grid(visible=False)
    return save(figure, dpi=_DPI)
