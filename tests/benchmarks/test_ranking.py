"""Which setting a report names, and what its tables say, for made-up measurements."""

import shutil
import subprocess

import numpy as np
import pytest
from diffdet.benchmarks import machine
from diffdet.benchmarks.accuracy import Accuracy, ClassAccuracy
from diffdet.benchmarks.bootstrap import Resampled
from diffdet.benchmarks.report import figures, latex, plots, summary
from diffdet.benchmarks.report.results import Method, Point, Setting, Sweep
from diffdet.benchmarks.timing import Timing

SHARED_NOISE = np.random.default_rng(0).normal(0, 3, 200)  # which images were drawn moves every setting alike
NAME = r"[a]*_b & 50% #1 $x^{2}$ ~ \input{none} <|> é ß 船"


def method(name="ours", classes=("ship",), upright=False, backend="onnxruntime"):
    return Method(name, name, frozenset(classes), upright, {}, backend=backend, device="CPU")


OURS = method()


def point(ms, score, steps=1, ensemble="all", of=OURS, p90=None, boxes=100):
    """Two points differ by about 0.3 from one resample to the next."""
    noise = SHARED_NOISE + np.random.default_rng(ms).normal(0, 0.2, 200)
    values = (score + np.r_[0, noise])[:, None, None].repeat(3, 2)
    accuracy = Accuracy("area", {"ship": ClassAccuracy(1, score, score, score)})
    setting = Setting("fp32", steps, boxes, ensemble) if of.backend else None
    return Point(of, setting, [accuracy], Resampled(50, ("ship",), values), Timing(ms, p90 or ms, ms, 20, ms, True))


def sweep_of(points, budget_ms=None, images=50, dataset="set"):
    return Sweep(dataset, "", images, "area", [0, 1], {}, "map", budget_ms, machine.describe(), points, [])


def test_the_front_goes_by_the_median_and_the_budget_by_p90():
    points = [point(10, 40), point(15, 39, 2), point(20, 45, 3, p90=26), point(30, 50, 4), point(40, 50, 5)]
    assert [one.latency.median for one in sweep_of(points).front] == [10, 20, 30]
    assert [sweep_of(points, ms).best().latency.median for ms in (25, 26, None)] == [10, 20, 30]
    assert sweep_of(points, 9).best() is None and "No setting is within 9 ms" in summary.answers(sweep_of(points, 9))[0]


def test_among_ties_the_fastest_is_best_unless_images_are_too_few_to_tell():
    one, two, four = points = [point(10, 48), point(12, 49.8, 2), point(16, 50, 4)]
    sweep = sweep_of(points)
    assert sweep.best() is two and sweep.most_accurate() is four and "fastest that ties" in summary.answers(sweep)[0]
    assert two.interval("map").low < one.mean("map"), "only the pairing can tell these two apart"
    assert "4 steps against one step, with 100 boxes: mAP +2.0" in summary.answers(sweep)[1]
    few = sweep_of(points, images=2)
    assert (
        few.best() is four and "too few images" in summary.answers(few)[1] and "fewer than" in summary.warnings(few)[0]
    )


def test_each_gain_has_a_verdict_and_starts_from_the_same_boxes():
    steps = [point(12, 50.1, 2), point(13, 48, 2, "last"), point(16, 52, 4)]
    table = summary.gains_table(sweep_of([point(5, 10, boxes=10), point(10, 50), *steps]))
    assert [row[-2:] for row in table.rows] == [
        ["within noise", "1.20x"],
        ["really worse", "1.30x"],
        ["really better", "1.60x"],
    ]
    assert summary.gains_table(sweep_of([steps[0], steps[2]])).title == "Difference from 2 steps"


@pytest.mark.parametrize(
    ("other", "cause"), [(method("b", upright=True), "only b is scored on upright"), (method("b", ["car"]), "over car")]
)
def test_a_model_that_is_scored_otherwise_is_ranked_apart(other, cause):
    ours, theirs = point(10, 50), point(5, 90, of=other)
    sweep = sweep_of([ours, theirs])
    assert sweep.best() is ours and sweep.front == [ours] and sweep.best(other) is theirs
    assert "not like for like" in summary.warnings(sweep)[0] and cause in summary.warnings(sweep)[0]


def test_result_files_join_the_front_but_are_not_named_best():
    ours, theirs = point(10, 50), point(5, 60, of=method("YOLO", backend=None))
    sweep = sweep_of([ours, theirs])
    assert sweep.front == [theirs] and sweep.best() is ours
    assert summary.detectors_table(sweep).rows[1][-1] == "really better"


@pytest.fixture(scope="module")
def mixed():
    ours = [point(10, 98), point(12, 100, 2), point(13, 97.9, 2, "last")]
    others = [
        point(30, 90, of=method(NAME, upright=True), boxes=300),
        point(5, 60, of=method("_" + NAME, backend=None)),
    ]
    return sweep_of(ours + others, 20, dataset=NAME)


def test_the_latex_has_the_form_of_table_8(mixed):
    rows = latex.table(mixed, "steps").splitlines()
    start = rows.index(r"method & boxes & [E] & step 1 & step 2 \\")
    assert rows[start + 2 : start + 4] == [
        r"ours & 100 &  & 98.00 & 97.90 ($-0.10$) \\",
        r" &  & \checkmark & 98.00 & 100.00 ($+2.00^*$) \\",
    ]
    assert r" &  & \checkmark & 100.00 ($+2.00^*$) & -- \\" in latex.table(mixed, "boxes")


def test_plots_stay_within_100_and_their_keys_differ_in_grey(mixed):
    drawn = plots.draw(mixed)
    assert all(axes.get_ylim()[1] <= 100 for figure in drawn.values() for axes in figure.axes)
    (legend,) = drawn["latency"].legends
    looks = {
        (key.get_marker(), key.get_linestyle(), key.get_fillstyle(), key.get_markerfacecolor() == "white")
        for key in legend.legend_handles[1:]
    }
    labels = [text.get_text() for text in legend.get_texts()]
    assert len(looks) == len(labels) - 1 and "ours, 100 boxes" in labels and labels[-4].startswith(" _[a]")
    pdf = figures.save(drawn["latency"], "pdf")
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and drawn["latency"].get_figwidth() == figures.COLUMN_INCHES


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_compiles(mixed, tmp_path):
    every_letter = latex.escape(" ".join(map(chr, range(0x250))))
    body = latex.table(mixed, "steps") + latex.table(mixed, "boxes") + every_letter
    preamble = r"\documentclass[twocolumn]{article}\usepackage{amssymb,booktabs}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\\begin{{document}}\n{body}\n\\end{{document}}\n", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and (tmp_path / "paper.pdf").exists(), done.stdout[-2000:]
