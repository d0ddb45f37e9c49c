import csv
import itertools
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from diffdet import Detector
from diffdet.benchmarks.report import files, sweep
from diffdet.benchmarks.report.results import Setting
from diffdet.benchmarks.timing import Timing
from diffdet.data.labels.dataset import read_dataset
from diffdet.engine.backends.onnxruntime import OnnxRuntimeBackend
from diffdet.engine.bundle import Bundle
from diffdet.errors import DiffdetError
from support import assert_refused, edit_manifest, write_dataset

QUICK = ["--backend", "onnxruntime", "--seconds", 0, "--seeds", 2]
RELEASED_COLUMNS = (
    "precision,steps,boxes,ensemble,class,objects,ap50,ap50_std,ap75,ap75_std,map,map_std,median_ms,p90_ms,pareto,"
)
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
    monkeypatch.setattr(OnnxRuntimeBackend, "backbone", lambda self, *args: runs.append(1) or backbone(self, *args))
    monkeypatch.setattr(
        sweep, "measure_interleaved", lambda calls, *_, **__: [Timing(1, 1, 1, 3, 1, True)] * len(calls)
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
    assert len(page.sources) == 4 + 2 and all(source.startswith("data:image/") for source in page.sources)
    with (tmp_path / "report.csv").open(newline="") as file:
        assert [row["class"] for row in csv.DictReader(file)] == ["", "'" + NAME]
    assert "\\<script\\>" in (tmp_path / "report.md").read_text()


def test_models_and_result_files_stand_in_one_report(cli, bundle_copy, tmp_path):
    dataset, out = write_dataset(tmp_path / "set", count=5, side=128), tmp_path / "report"
    once = ["--steps", 1, "--boxes", 30]
    assert (
        cli("detect", dataset / "images", *once, "--score", 0, "--format", "dota", "--out", tmp_path / "found")[0] == 0
    )
    one_pass = shutil.copytree(bundle_copy, tmp_path / "one-pass")
    edit_manifest(one_pass, timesteps=0, steps=1, clip="corners")
    detectors = ["--model", bundle_copy, "--model", one_pass, "--results", "=YOLO", tmp_path / "found", 0.5]
    code, printed, _ = cli("report", dataset, "--out", out, *detectors, "--steps", "1,2", "--boxes", 30, *QUICK)
    assert code == 0 and "one-pass is not like for like with bundle" in printed
    assert all((out / name).stat().st_size for name in files.NAMES)

    report = json.loads((out / "report.json").read_text())
    ran = [(point["model"], point["steps"]) for point in report["points"]]
    assert ran == [("bundle", 1), ("bundle", 2), ("bundle", 2), ("one-pass", 1), ("=YOLO", None)]
    live, pooled, *_, from_files = report["points"]
    assert from_files["ap50"] == pytest.approx(live["seeds"][0]["ap50"], abs=0.5) and from_files["pareto"]
    assert pooled["gain"]["map"]["value"] == pytest.approx(pooled["map"] - live["map"], abs=1e-3)
    assert live["map_low"] < live["map"] < live["map_high"] and report["best_model"] == "bundle"
    text = " ".join(Page(out / "report.html").text)
    assert all(str(value) in text for value in report["provenance"].values()) and "not like for like" in text
    with (out / "report.csv").open(newline="") as file:
        heading, *rows = csv.reader(file)
    assert ",".join(heading).startswith(RELEASED_COLUMNS) and rows[-1][heading.index("model")] == "'=YOLO"

    code, printed, _ = cli("compare", out, out / "report.json")
    assert code == 0 and "=YOLO: mAP" in printed and "one-pass, fp32, steps 1, boxes 30, all: AP50" in printed


def test_upright_makes_oriented_and_upright_models_alike(dataset, bundle_copy):
    edit_manifest(bundle_copy, clip="corners")
    request = sweep.Request([None, bundle_copy], steps=[1], boxes=[20], seeds=[0], upright=True, seconds=0)
    result = sweep.run(read_dataset(dataset, ["val"]), "set", request)
    assert result.methods[0].is_like(result.methods[1]) and result.points[0].seeds[0].by_hulls > 0


def test_each_model_is_swept_only_over_what_it_allows():
    diffusion = replace(Bundle.open().manifest, boxes=60)
    learnt = replace(diffusion, timesteps=0, steps=1, boxes=100, learnt_boxes=True)

    def runs(manifest, manifests, **asked):
        return {(run.steps, run.boxes, run.seed) for run in sweep.runs_of(manifest, manifests, sweep.Request(**asked))}

    assert runs(diffusion, [diffusion]) == set(itertools.product((1, 2, 4), (10, 20, 60), (0, 1, 2)))
    assert runs(learnt, [learnt]) == runs(learnt, [diffusion, learnt], steps=[2], boxes=[5]) == {(1, 100, 0)}
    for asked, cause in (({"steps": [2]}, "steps"), ({"boxes": [5]}, "boxes")):
        with pytest.raises(DiffdetError, match=cause):
            runs(learnt, [learnt], **asked)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--steps", "1,0"], "steps"),
        (["--boxes", "a"], "--boxes"),
        (["--save-default"], "copy that folder"),
        (["--model", "a", "--model", "b", "--save-default"], "a single --model"),
        (["--model", "a", "--model", "a"], "two detectors are called a"),
        (["--results", "YOLO", "12", "folder"], "NAME PATH MS"),
        (["--results", "YOLO", "nowhere", "12"], "nowhere"),
        (["--class-map", "a=b"], "add --results"),
    ],
)
def test_impossible_sweeps(cli, dataset, tmp_path, options, cause):
    assert_refused(cli("report", dataset, "--out", tmp_path / "out", *options), cause)
    assert not (tmp_path / "out").exists()
