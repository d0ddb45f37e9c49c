import json
from pathlib import Path

import numpy as np
import pytest
from diffdet import Detections, Detector
from diffdet.benchmarks.accuracy import match_all, score, table
from diffdet.benchmarks.coco import coco_figures
from diffdet.data.labels import read_dataset
from diffdet.data.labels.sample import LabelledObject, Sample
from support import ap50, assert_refused, edit_manifest, write_dataset

CLASSES = ("a", "b", "c", "d")


def detections(boxes, scores, labels):
    return Detections(np.array(boxes, float).reshape(-1, 5), np.array(scores, float), np.array(labels, int), CLASSES)


@pytest.mark.parametrize("rule", ["area", "11-point"])
def test_the_recorded_map(ops, rule):
    samples, results = [], []
    for image in np.union1d(ops["map_gt"][:, 0], ops["map_det"][:, 0]):
        truth, found = (ops[key][ops[key][:, 0] == image] for key in ("map_gt", "map_det"))
        if image == 4:
            truth = truth[:0]  # upstream forgets the objects of an image that has only difficult ones
        samples.append(
            Sample.of(Path(), [LabelledObject(row[3:], CLASSES[int(row[1])], bool(row[2])) for row in truth])
        )
        found = found[np.argsort(-found[:, 7])]
        results.append(detections(found[:, 2:7], found[:, 7], found[:, 1]))
    mean, key = score(samples, results, [rule])[0].mean, f"map_{rule.replace('-', '')}"
    assert [mean.ap50, mean.ap75] == pytest.approx([100 * ops[f"{key}_0.5"], 100 * ops[f"{key}_0.75"]], abs=1e-4)


def test_map_and_cocos_protocol_on_a_case_worked_by_hand():
    objects = [
        LabelledObject([50, 50, 100, 50, 0], "a", False, 900.0),
        LabelledObject([300, 50, 40, 40, 0], "a", True, 1600.0),
    ]
    samples = [Sample.of(Path(), objects)]
    results = [detections([[300, 50, 40, 40, 0], [50, 50, 72, 50, 0]], [0.9, 0.8], [0, 0])]  # an IoU of 0.72
    mean, figures = score(samples, results)[0].mean, coco_figures(samples, results)
    assert (mean.objects, mean.ap50, mean.ap75, mean.map) == (1, 100, 0, 50)
    assert [figures[name] for name in ("AP50", "AP75", "AP", "APs")] == pytest.approx([100, 0, 50, 50])
    assert figures["APm"] is None  # sizes go by the labelled area
    assert coco_figures(samples, [detections([], [], [])])["AP"] == 0


def test_an_upright_model_is_also_scored_by_cocos_protocol(cli, bundle_copy, tmp_path):
    edit_manifest(bundle_copy, clip="corners")
    code, out, _ = cli(
        "eval", write_dataset(tmp_path / "set", 1), "--model", bundle_copy, "--json", tmp_path / "ap.json"
    )
    assert code == 0 and "COCO protocol: AP " in out and "11-point rule" in out
    assert len(json.loads((tmp_path / "ap.json").read_text())["coco"]) == 12


def test_labels_are_checked_before_any_inference(cli, tmp_path, monkeypatch):
    monkeypatch.delattr(Detector, "stream")
    (write_dataset(tmp_path, 3, 128) / "labelTxt" / "2.txt").write_text("\n1 2 3 ship\n")
    assert_refused(cli("eval", tmp_path), "2.txt, line 2")


@pytest.mark.parametrize(("name", "least"), [("ssdd", 93), ("hit_uav", 71)])
def test_the_built_in_model_on_real_images(shared, name, least):
    assert ap50(Detector(backend="onnxruntime"), read_dataset(shared / "data" / name)) >= least


@pytest.mark.parametrize("upright", [True, False])
def test_only_upright_labels_are_matched_by_hulls(upright):
    side = 100 / np.sqrt(2)  # of the hull of an 80 x 20 box at 45 degrees
    samples = [Sample.of(Path(), [LabelledObject([50, 50, side, side, 0], "a", upright=upright)])]
    result = score(samples, [detections([[50, 50, 80, 20, np.pi / 4]], [0.9], [0])])
    assert result[0].mean.map == 100 * upright
    assert ("upright hulls" in table(result, ["area"])) == upright


def test_counts_and_the_best_score():
    boxes = [[100 * n, 50, 40, 20, 0] for n in range(6)]
    samples = [Sample.of(Path(), [LabelledObject(box, "a") for box in boxes[:4]])]
    scorer = match_all(samples, [detections([*boxes[:3], *boxes[4:]], [0.9, 0.8, 0.7, 0.4, 0.35], [0, 0, 0, 0, 1])])
    counts = scorer.counts(0.3)
    assert (counts.objects, counts.hits, counts.false_alarms, counts.f1) == (4, 3, 2, pytest.approx(6 / 9))
    assert 0.5 <= scorer.best_score() <= 0.6  # in the middle of the gap, not at its edge
    assert match_all(samples, [detections([], [], [])]).best_score() is None
