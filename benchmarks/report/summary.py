"""A sweep in sentences and tables, which the terminal, the page and the Markdown file share."""

from collections.abc import Sequence
from dataclasses import replace

from ...errors import plural
from ..accuracy import METRICS
from ..bootstrap import MIN_IMAGES, RESAMPLES, Interval
from ..tables import Table
from ..timing import STABLE_WITHIN
from .results import Method, Point, Sweep

_SETTING_HEADING = ("Detector", "Precision", "Steps", "Boxes", "Ensemble")


def count_steps(steps: int) -> str:
    return "one step" if steps == 1 else f"{steps} steps"


def baseline_words(sweep: Sweep) -> str:
    """Return what gains are measured from: "one step", unless the sweep leaves that out."""
    baselines = filter(None, map(sweep.baseline, sweep.points))
    return count_steps(next((point.setting.steps for point in baselines if point.setting), 1))


def label(sweep: Sweep, point: Point) -> str:
    if point.setting is None:
        return point.method.name
    return f"{point.method.name} {point.setting}" if len(sweep.methods) > 1 else str(point.setting)


def verdict(sweep: Sweep, difference: Interval) -> str:
    """Say in a few words whether a paired difference is real."""
    if not sweep.has_enough_images:
        return "too few images"
    if not sweep.is_real(difference):
        return "within noise"
    return "really better" if difference.value > 0 else "really worse"


def _best_sentence(sweep: Sweep, method: Method | None) -> str:
    title, best, top = METRICS[sweep.metric], sweep.best(method), sweep.most_accurate(method)
    within = f" within {sweep.budget_ms:g} ms at p90" if sweep.budget_ms else ""
    if best is None or top is None:
        nearest = min((point for point in sweep.ranked(method) if point.setting), key=lambda point: point.latency.p90)
        return f"No setting is{within}. The nearest is {label(sweep, nearest)}, with {nearest.latency.p90:.1f} ms."
    figures = (
        f"{title} {best.interval(sweep.metric):.1f}; median {best.latency.median:.1f} ms, p90 {best.latency.p90:.1f} ms"
    )
    sentence = f"Best{within}: {label(sweep, best)} ({figures})."
    if best is not top:
        lead = top.minus(best, sweep.metric)
        sentence += f" It is the fastest that ties with the most accurate, {label(sweep, top)} ({lead:+.2f})."
    return sentence


def _steps_sentence(sweep: Sweep, method: Method) -> str | None:
    """Compare the most steps and boxes with one step. Picking the largest of many gains would flatter the steps."""
    settings = [(point.setting, point) for point in sweep.ranked(method) if point.setting]
    precision = next(p.setting.precision for p in sweep.points if p.setting and p.method is method and not p.advice)
    setting, point = max(
        settings,
        key=lambda pair: (pair[0].precision == precision, pair[0].steps, pair[0].boxes, pair[0].ensemble == "all"),
    )
    gain = sweep.gain(point, sweep.metric)
    if gain is None:
        return None
    name = f"{method.name}: " if len(sweep.methods) > 1 else ""
    change = f"{METRICS[sweep.metric]} {gain:+.2f}, {verdict(sweep, gain)}"
    return f"{name}{setting.steps} steps against {baseline_words(sweep)}, with {setting.boxes} boxes: {change}."


def answers(sweep: Sweep) -> list[str]:
    """Return sentences on the best setting, and on whether more steps help each model."""
    sentences = [_best_sentence(sweep, None), *(_steps_sentence(sweep, model) for model in sweep.models)]
    return [sentence for sentence in sentences if sentence]


def _differences(method: Method, first: Method) -> list[str]:
    differences = []
    if method.classes != first.classes:
        classes, firsts = (", ".join(sorted(one.classes)) for one in (method, first))
        differences.append(f"its mean is over {classes}, and the other's over {firsts}")
    if method.upright != first.upright:
        easier = method if method.upright else first
        differences.append(f"only {easier.name} is scored on upright boxes (--upright scores all that way)")
    return differences


def warnings(sweep: Sweep) -> list[str]:
    """Return all that a reader must know before comparing the figures."""
    first, sentences = sweep.methods[0], []
    for method in sweep.methods[1:]:
        if not method.is_like(first):
            reasons = "; ".join(_differences(method, first))
            sentences.append(f"{method.name} is not like for like with {first.name}, and is ranked apart: {reasons}.")
        if not method.backend:
            sentences.append(f"{method.name}'s latency was given, not measured here, so it is never named best.")
        elif (method.backend, method.timed_on) != (first.backend, first.timed_on):
            other, firsts = (f"{one.name} was timed with {one.backend} on {one.timed_on}" for one in (method, first))
            sentences.append(f"{other}, but {firsts}.")
    if not sweep.has_enough_images:
        sentences.append(
            f"With fewer than {MIN_IMAGES} images the intervals mean little, so the highest mean is named best."
        )
    timed = [point.latency for point in sweep.points if point.setting]
    unstable = sum(not latency.stable for latency in timed)
    if unstable:
        sentences.append(
            f"{unstable} of {len(timed)} median latencies had not settled to within {STABLE_WITHIN:.1%} when time ran "
            "out; raise --seconds, or use a quieter machine."
        )
    sentences += dict.fromkeys(f"Note that {point.advice}." for point in sweep.points if point.advice)
    for model in sweep.models:
        if model.unknown:
            counts = ", ".join(f"{name} ({count})" for name, count in model.unknown.items())
            sentences.append(f"Objects not scored, as {model.name} lacks their class: {counts}.")
    return sentences


def _setting_cells(point: Point) -> list[str]:
    return [point.method.name, *map(str, point.setting or [""] * 4)]


def _accuracy_cells(point: Point, name: str | None = None) -> list[str]:
    return [f"{point.interval(metric, name):.1f}" for metric in METRICS]


def _latency_cells(point: Point) -> list[str]:
    latency = point.latency
    if point.setting is None:
        return [f"{latency.median:.1f}", "given", ""]
    median = f"{'' if latency.stable else '~'}{latency.median:.1f}"
    return [median, f"{latency.p10:.1f} to {latency.p90:.1f}", str(latency.runs)]


def _table_of_points(
    sweep: Sweep, title: str, heading: Sequence[str], cells: dict[Point, list[str]], note: str
) -> Table:
    rows = [[*_setting_cells(point), *row] for point, row in cells.items()]
    table = Table(title, [*_SETTING_HEADING, *heading], rows, note)
    return table if len(sweep.methods) > 1 else table.without_columns("Detector")


def settings_table(sweep: Sweep, title: str, points: Sequence[Point]) -> Table:
    heading = [*METRICS.values(), "Median ms", "p10 to p90", "Timings", "Front"]
    cells = {p: [*_accuracy_cells(p), *_latency_cells(p), "yes" if p in sweep.front else ""] for p in points}
    note = "Brackets hold 95% intervals."
    if any(point.latency.stable is False for point in points):
        note += " A median marked ~ had not settled."
    return _table_of_points(sweep, title, heading, cells, note)


def gains_table(sweep: Sweep) -> Table:
    cells = {}
    for point in sweep.points:
        baseline = sweep.baseline(point)
        if baseline:
            gains = {metric: point.minus(baseline, metric) for metric in METRICS}
            slowdown = f"{point.latency.median / baseline.latency.median:.2f}x"
            cells[point] = [
                *(f"{gain:+.2f}" for gain in gains.values()),
                verdict(sweep, gains[sweep.metric]),
                slowdown,
            ]
    heading = [*METRICS.values(), f"{METRICS[sweep.metric]} is", "Latency"]
    note = (
        "A difference is real if its paired 95% interval excludes zero. It can be real though the two settings' own "
        "intervals overlap. Each row is tested alone, so about one in twenty without an effect will pass by chance."
    )
    return _table_of_points(sweep, f"Difference from {baseline_words(sweep)}", heading, cells, note)


def detectors_table(sweep: Sweep) -> Table:
    """Tabulate each model's best setting and each set of result files, against the best of all."""
    overall, cells = sweep.best(), {}
    for method in sweep.methods:
        point = sweep.best(method) if method.backend else sweep.ranked(method)[0]
        if point is None:
            continue
        if overall is None or point is overall:
            against = ["", "best" if overall else ""]
        elif method.is_like(overall.method):
            difference = point.minus(overall, sweep.metric)
            against = [f"{difference:+.2f}", verdict(sweep, difference)]
        else:
            against = ["", "not like for like"]
        cells[point] = [*_accuracy_cells(point), _latency_cells(point)[0], *against]
    heading = [*METRICS.values(), "Median ms", f"{METRICS[sweep.metric]} against the best", "Verdict"]
    note = "A model with no setting within the budget is left out." if len(cells) < len(sweep.methods) else ""
    return _table_of_points(sweep, "Each detector at its best", heading, cells, note)


def classes_table(sweep: Sweep, point: Point) -> Table:
    scored = point.seeds[0]
    rows = [[name, str(figures.objects), *_accuracy_cells(point, name)] for name, figures in scored.classes.items()]
    rows.append(["mean", str(scored.mean.objects), *_accuracy_cells(point)])
    return Table(label(sweep, point), ["Class", "Objects", *METRICS.values()], rows)


def tables(sweep: Sweep) -> list[Table]:
    """Return the report's main tables, without those that would be empty."""
    candidates = [detectors_table(sweep)] if len(sweep.methods) > 1 else []
    candidates += [gains_table(sweep), settings_table(sweep, "Every setting", sweep.points)]
    return [table for table in candidates if table.rows]


def _describe(method: Method) -> str:
    boxes = "upright" if method.upright else "oriented"
    if method.provenance is None:
        return f"result files {method.path}, scored on {boxes} boxes"
    weights = f"SHA-256 of the weights: {method.provenance.model_sha256}"
    return f"{method.path} ({method.family}), scored on {boxes} boxes; {weights}"


def facts(sweep: Sweep) -> list[tuple[str, str]]:
    """Return how the sweep was measured, as titles and values."""
    first, machine = sweep.methods[0], sweep.machine
    assert first.provenance
    upright_labels = 0 if first.upright else sweep.points[0].seeds[0].by_hulls
    rows = [
        *((method.name, _describe(method)) for method in sweep.methods),
        ("Dataset and split", f"{sweep.dataset}: {plural(sweep.images, 'image')} in {sweep.folder}"),
        ("AP rule", f"{sweep.rule}; exact IoU; difficult objects ignored; mAP is the mean over IoU 0.5 to 0.95"),
        ("Seeds", f"{', '.join(map(str, sweep.seeds))}; each figure is their mean"),
        ("Intervals", f"95%, by a paired bootstrap of {RESAMPLES} resamples over images and seeds"),
        ("Upright labels", upright_labels and f"{upright_labels} were matched with the detections' upright boxes"),
        ("Ensemble rules", "all: every step is pooled before NMS; last: the last step alone"),
        ("Latency", f"from a decoded image to detections on the host, on {first.timed_on}; all settings take turns"),
        ("Back end", f"{first.backend} on {first.device}"),
        ("Hardware", f"{machine['cpu']}, {machine['cores']} cores; {machine['gpu'] or 'no GPU'}"),
        ("Jetson", machine["jetson"]),
        ("Libraries", ", ".join(f"{name} {version}" for name, version in machine["versions"].items())),
        *replace(first.provenance, model_sha256=None).rows(),  # each model's hash stands in its own row
    ]
    return [(title, str(value)) for title, value in rows if value]


def terminal_lines(sweep: Sweep) -> list[str]:
    first = sweep.methods[0]
    front = settings_table(sweep, f"The Pareto front on {first.backend}, {first.device}", sweep.front)
    shown = [front.without_columns("Front")]
    if len(sweep.methods) > 1:
        shown.append(detectors_table(sweep))
    return [*(line for table in shown for line in [*table.lines(), ""]), *warnings(sweep), *answers(sweep)]
