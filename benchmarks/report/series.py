"""Groups a sweep's points into the lines of a plot, or the rows of a table."""

from dataclasses import dataclass
from typing import Literal

from .results import Method, Point, Sweep
from .summary import count_steps

Axis = Literal["steps", "boxes"]


@dataclass(frozen=True)
class Series:
    """The points of one model that differ only along one axis."""

    method: Method
    precision: str
    held: int  # the boxes along the axis of steps, and the steps along that of boxes
    ensemble: str
    points: dict[int, Point]  # by their value on the axis, rising


def along(sweep: Sweep, axis: Axis) -> list[Series]:
    """Return every model's series. One step serves both ensemble rules, so its point starts the series of each."""
    groups: dict[tuple[Method, str, int, str], dict[int, Point]] = {}
    for point in sweep.points:
        if point.setting is None:
            continue
        precision, steps, boxes, ensemble = point.setting
        if axis == "boxes":
            groups.setdefault((point.method, precision, steps, ensemble), {})[boxes] = point
            continue
        ensembles = [ensemble]
        if steps == 1:
            ensembles = sorted({p.setting.ensemble for p in sweep.points if p.setting and p.method is point.method})
        for rule in ensembles:
            groups.setdefault((point.method, precision, boxes, rule), {})[steps] = point
    return [Series(*key, points) for key, points in groups.items()]


def describe(series: Series, axis: Axis, sweep: Sweep) -> str:
    """Return a series' label in a plot, without the ensemble rule or what all series share."""
    words = [series.method.name] if len(sweep.methods) > 1 else []
    if len({point.setting.precision for point in sweep.points if point.setting}) > 1:
        words.append(series.precision.upper())
    words.append(f"{series.held} boxes" if axis == "steps" else count_steps(series.held))
    return ", ".join(words)
