import csv
import json
from html.parser import HTMLParser

import pytest
from diffdet import Detector
from diffdet.benchmarks.accuracy import Accuracy, ClassAccuracy
from diffdet.benchmarks.report.sweep import Point, Setting, Sweep
from diffdet.benchmarks.timing import Timing
from diffdet.engine.backends.onnxruntime import OnnxRuntimeBackend
from support import assert_refused, edit_manifest, write_dataset

QUICK = ["--backend", "onnxruntime", "--seconds", 0, "--seeds", 2]
NAME = '=cmd|"<script>alert(1)</script>$x^$'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "<i>set", count=2)


def test_a_sweep_equals_eval_and_runs_the_backbone_once_for_each_image(cli, dataset, calibrated, tmp_path, monkeypatch):
    runs, backbone = [], OnnxRuntimeBackend.backbone
    monkeypatch.setattr(OnnxRuntimeBackend, "backbone", lambda self, *own: runs.append(1) or backbone(self, *own))
    monkeypatch.setattr(
        "diffdet.benchmarks.report.sweep.measure_each", lambda calls, _: [Timing(1, 1, 1, 0)] * len(calls)
    )
    grid = ["--steps", "2,1", "--boxes", "20,40", "--precision", "fp32,int8", "--model", calibrated]
    assert cli("report", dataset, "--out", tmp_path, *grid, *QUICK)[0] == 0
    assert len(runs) == 2 * 2 + 1  # and once for the picture
    points = json.loads((tmp_path / "report.json").read_text())["points"]
    assert len(points) == 2 * 2 * 3
    for point in (points[0], points[-1]):
        setting = [x for name in Setting._fields for x in (f"--{name}", point[name])]
        cli("eval", dataset, *setting, "--seed", 1, "--model", calibrated, *QUICK[:2], "--json", tmp_path / "ap.json")
        assert json.loads((tmp_path / "ap.json").read_text())["classes"] == point["seeds"][1]["classes"]
    assert any(point["map_std"] > 0 for point in points)


def test_names_stay_text_and_the_best_setting_becomes_the_default(cli, dataset, bundle_copy, tmp_path):
    edit_manifest(bundle_copy, classes=[NAME, "b", "c", "d"])
    for path in (dataset / "labelTxt").iterdir():
        path.unlink()
    box = "<cx>64</cx><cy>64</cy><w>50</w><h>20</h><angle>0</angle>"
    for seed in range(2):
        xml = f"<annotation><object><name><![CDATA[{NAME}]]></name>{box}</object></annotation>"
        (dataset / "labelTxt" / f"{seed}.xml").write_text(xml)
    grid = ["--steps", 2, "--boxes", 33, "--ensemble", "last", "--model", bundle_copy, "--save-default", *QUICK]
    code, out, _ = cli("report", dataset, "--out", tmp_path, *grid, "--budget-ms", 0.001)
    assert (
        code == 1
        and "No setting is within" in out
        and Detector(bundle_copy).settings().boxes == Detector().settings().boxes
    )
    assert cli("report", dataset, "--out", tmp_path, *grid, "--budget-ms", 1e6)[0] == 0
    assert str(Detector(bundle_copy).settings()) == "steps 2, boxes 33, seed 0, ensemble last"

    page = Page(tmp_path / "report.html")
    assert NAME in page.text and any("<i>set" in text for text in page.text) and not page.tags & {"script", "i", "link"}
    assert len(page.sources) == 3 + 2 and all(source.startswith("data:image/") for source in page.sources)
    with (tmp_path / "report.csv").open(newline="") as file:
        assert [row["class"] for row in csv.DictReader(file)] == ["", "'" + NAME]


def test_the_front_and_the_budget():
    def point(ms, score):
        accuracy = Accuracy("area", {"a": ClassAccuracy(1, 0, 0, score)})
        return Point(Setting("fp32", ms, 1, "all"), [accuracy], Timing(ms, ms, ms, 1))

    sweep = Sweep({}, "map", [point(30, 50), point(10, 40), point(15, 39), point(20, 45), point(40, 50)])
    assert [own.latency.median for own in sweep.front()] == [10, 20, 30]
    assert [sweep.best(ms).latency.median for ms in (19, 20, None)] == [10, 20, 30] and sweep.best(9) is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--steps", "1,0"], "steps"), (["--boxes", "a"], "--boxes"), (["--save-default"], "copy that folder")],
)
def test_impossible_sweeps(cli, dataset, tmp_path, options, cause):
    assert_refused(cli("report", dataset, "--out", tmp_path / "out", *options), cause)
    assert not (tmp_path / "out").exists()
