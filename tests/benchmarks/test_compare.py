"""`diffdet compare`, starting from files that the first release's bench and report wrote."""

import json
from pathlib import Path

import pytest
from support import assert_refused, write_dataset

BENCH, REPORT = (Path(__file__).parents[1] / "formats" / name for name in ("bench-1.json", "report-1.json"))


def row(out, title):
    return next(line.removeprefix(title).split() for line in out.splitlines() if line.startswith(title))


def test_figures_and_what_differs(cli, tmp_path):
    record = json.loads(BENCH.read_text())
    record["frame"]["median"] *= 2
    record["stages"]["step 2"] = {"median": 1.5}
    record["steps"], record["machine"]["cpu"] = 2, "a|<b>"
    (tmp_path / "b.json").write_text(json.dumps(record))
    code, out, _ = cli("compare", BENCH, tmp_path / "b.json")
    assert code == 0 and row(out, "frame, median ms") == ["9.46", "18.92", "(2.00x)"]
    assert (row(out, "step 2, ms"), row(out, "steps"), row(out, "CPU")[-1]) == (["-", "1.50"], ["1", "2"], "a|<b>")
    assert "did not measure the same work" in out and "boxes" not in out
    assert r"| CPU | AMD EPYC | a\|\<b\> |" in cli("compare", BENCH, tmp_path / "b.json", "--markdown")[1]


def test_a_first_release_report_shares_rows_with_a_new_one(cli, tmp_path):
    grid = ["--steps", 1, "--boxes", 20, "--seeds", 1, "--seconds", 0, "--backend", "onnxruntime"]
    cli("report", write_dataset(tmp_path / "set", 2, 128), "--out", tmp_path / "new", *grid)
    now = json.loads((tmp_path / "new/report.json").read_text())
    before = json.loads(REPORT.read_text())
    assert before.keys() <= now.keys() and before["points"][0].keys() <= now["points"][0].keys()
    code, out, _ = cli("compare", REPORT, tmp_path / "new")
    score = now["points"][0]["map"]
    assert code == 0 and row(out, "fp32, steps 1, boxes 20, all: mAP") == [
        "60.00",
        f"{score:.2f}",
        f"({score - 60:+.2f})",
    ]
    assert row(out, "images") == ["1", "2"] and "Not recorded in every file: weights" in out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (REPORT.read_text(), "one kind"),
        (BENCH.read_text()[:200], "is not JSON"),
        ("[]", "holds no timings"),
        ('{"frame": {}}', "lacks 'median'"),
        ('{"points": 3}', "not as bench or report wrote it"),
    ],
    ids=range(5),
)
def test_other_files_are_refused(cli, tmp_path, content, cause):
    (tmp_path / "b.json").write_text(content)
    assert_refused(cli("compare", BENCH, tmp_path / "b.json"), cause, "b.json")


def test_one_file_is_too_few(cli):
    assert_refused(cli("compare", BENCH), "from 2")
