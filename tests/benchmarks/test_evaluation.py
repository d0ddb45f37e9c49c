import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from diffdet import Detections, Detector
from diffdet.benchmarks.accuracy import match_all
from diffdet.benchmarks.evaluation import pictures, plots
from diffdet.benchmarks.evaluation.mistakes import ImageMistakes, Mistakes
from diffdet.data.drawing import write_picture
from diffdet.data.formats import dota_lines
from diffdet.data.labels.sample import LabelledObject, Sample
from diffdet.data.levels import ReadOptions
from diffdet.engine.bundle import Bundle
from diffdet.geometry import corners
from shapely import Polygon
from support import assert_refused, edit_manifest, write_dataset
from synthetic_detector import CLASSES, detect, labelled_images

QUICK = ["--boxes", 40, "--steps", 1]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("scenes"), 5, 192)


@pytest.fixture
def evaluate(cli, tmp_path):
    def run(*arguments):
        code, _, err = cli("eval", *arguments, "--json", tmp_path / "figures.json")
        assert code == 0, err
        return json.loads((tmp_path / "figures.json").read_text())

    return run


def write_dota(folder, samples, results, names=CLASSES):
    """A dataset of blank images, and a Task1 file for each class."""
    for inner in ("set/labelTxt", "task1"):
        (folder / inner).mkdir(parents=True)
    lines = [[] for _ in names]
    for sample, found in zip(samples, results, strict=True):
        write_picture(folder / "set/images" / sample.image, np.zeros((200, 900, 3), np.uint8))
        objects = zip(corners(sample.boxes).reshape(-1, 8), sample.labels(CLASSES), sample.difficult, strict=True)
        text = "".join(
            f"{' '.join(map(str, outline))} {names[label]} {int(hard)}\n" for outline, label, hard in objects
        )
        (folder / "set/labelTxt" / f"{sample.image.stem}.txt").write_text(text)
        for label, line in dota_lines(sample.image.stem, found):
            lines[label].append(line)
    for name, class_lines in zip(names, lines, strict=True):
        (folder / "task1" / f"Task1_{name}.txt").write_text("".join(class_lines))
    return folder / "set", folder / "task1"


def ap50_by_dotas_rule(label_folder, result_file, name):
    """The development kit's rule, from the files, with Shapely's polygons and none of diffdet's code."""

    def polygon(fields):
        return Polygon(np.array(fields, float).reshape(4, 2))

    objects = {}
    for path in label_folder.iterdir():
        rows = [line.split() for line in path.read_text().splitlines()]
        objects[path.stem] = [(polygon(row[:8]), row[9] == "1") for row in rows if row[8] == name]
    total = sum(not difficult for image in objects.values() for _, difficult in image)
    taken, counted, points = set(), 0, []
    for image, _, *outline in sorted(map(str.split, result_file.read_text().splitlines()), key=lambda r: -float(r[1])):
        box = polygon(outline)
        overlaps = [box.intersection(other).area / box.union(other).area for other, _ in objects[image]]
        if max(overlaps, default=0) > 0.5:
            best = int(np.argmax(overlaps))
            if objects[image][best][1]:
                continue
            taken.add((image, best))
        counted += 1
        points.append((len(taken) / total, len(taken) / counted))
    levels = np.arange(0, 1.1, 0.1)
    return 100 * np.mean([max((p for recall, p in points if recall >= level), default=0) for level in levels])


def test_files_written_by_detect_score_as_the_live_model_does(cli, evaluate, scenes, tmp_path):
    live, out = evaluate(scenes, *QUICK), tmp_path / "out"
    assert live["ap50"] > 0 and live["provenance"]["model_sha256"]
    formats = ["--format", "json,csv,dota,coco,yolo"]
    assert cli("detect", scenes / "images", *QUICK, "--score", 0, "--out", out, *formats)[0] == 0
    joined = tmp_path / "joined.csv"
    joined.write_bytes(b"".join(path.read_bytes() for path in out.glob("*.csv")))
    for results in (out, joined, out / "dota", out / "coco.json"):
        stored = evaluate(scenes, "--results", results)
        assert [stored[key] for key in ("ap50", "ap75")] == pytest.approx([live["ap50"], live["ap75"]], abs=0.01)
        assert stored["map"] == pytest.approx(live["map"], abs=0.5)  # text rounds corners to 0.01 pixels
        assert stored["best"] == live["best"]
    by_the_kit = ap50_by_dotas_rule(scenes / "labelTxt", out / "dota/Task1_ship.txt", "ship")
    assert live["11-point"]["ap50"] == pytest.approx(by_the_kit, abs=0.01)
    assert_refused(cli("eval", scenes, "--results", out / "yolo"), "no score")


def test_dotas_rule_with_difficult_objects_and_duplicates(evaluate, tmp_path):
    rng = np.random.default_rng(0)
    samples = labelled_images(rng, 12, difficult=0.2)
    results = [
        Detections(
            *(np.concatenate([getattr(one, key) for one in pair]) for key in ("boxes", "scores", "labels")), CLASSES
        )
        for pair in zip(detect(rng, samples, jitter=5), detect(rng, samples, recall=0.3), strict=True)
    ]
    dataset, task1 = write_dota(tmp_path, samples, results)
    figures = evaluate(dataset, "--results", task1)
    for name in CLASSES:
        wanted = ap50_by_dotas_rule(dataset / "labelTxt", task1 / f"Task1_{name}.txt", name)
        assert 20 < wanted < 90 and figures["11-point"]["classes"][name]["ap50"] == pytest.approx(wanted)
    low, high = figures["intervals"]["ap50"]
    assert low < figures["ap50"] < high

    (task1 / "Task1_b.txt").write_text("")
    assert evaluate(dataset, "--results", task1)["classes"]["b"]["ap50"] == 0  # leaving it out would flatter the mean
    assert evaluate(dataset, "--results", task1, "--classes", "A")["ap50"] == figures["classes"]["a"]["ap50"]
    (task1 / "Task1_b.txt").unlink()  # now the detector lacks the class, as a live model may
    assert list(evaluate(dataset, "--results", task1)["unknown"]) == ["b"]
    assert evaluate(dataset, "--results", task1, "--classes", "a,b")["classes"]["b"]["ap50"] == 0


def test_a_live_models_classes_can_be_renamed(cli, evaluate, tmp_path):
    dataset = write_dataset(tmp_path / "set", 1, 192)
    before = evaluate(dataset, *QUICK)
    labels = dataset / "labelTxt/0.txt"
    labels.write_text(labels.read_text().replace("ship", "vessel"))
    assert evaluate(dataset, *QUICK, "--class-map", "ship=vessel")["classes"] == {"vessel": before["classes"]["ship"]}
    assert "intervals" not in before  # one image can give none
    assert_refused(cli("eval", dataset, "--class-map", "boat=vessel"), "'boat'", "ship")


def test_save_default_stores_the_best_score_and_nothing_else(cli, evaluate, scenes, bundle_copy):
    edit_manifest(bundle_copy, score=0.999)
    before = Bundle.open(bundle_copy).manifest
    best = evaluate(scenes, "--model", bundle_copy, *QUICK, "--save-default")["best"]["score"]
    assert Bundle.open(bundle_copy).manifest == replace(before, score=best)
    assert Detector(bundle_copy).settings().score == best < 0.999
    assert_refused(cli("eval", scenes, "--save-default"), "cannot be changed")
    assert_refused(cli("eval", scenes, "--results", scenes, "--save-default"), "not --results")
    assert_refused(cli("eval", scenes, "--results", scenes, "--steps", 2), "--steps")


def test_the_page_keeps_names_as_text_and_overwrites_only_its_own(cli, tmp_path):
    rng = np.random.default_rng(1)
    samples = labelled_images(rng, 5)
    dataset, task1 = write_dota(tmp_path, samples, detect(rng, samples), names=("<img>&", "$\\x$"))
    command = ["eval", dataset, "--results", task1, "--out", tmp_path / "page"]
    assert cli(*command)[0] == 0
    page = (tmp_path / "page/eval.html").read_text()
    figures = json.loads((tmp_path / "page/eval.json").read_text())
    assert "&lt;img&gt;&amp;" in page and "<img>" not in page
    assert Counter(re.findall("data:image/(\\w+)", page)) == {"png": 4, "jpeg": len(figures["mistakes"]["worst"])}
    assert f"<b>{figures['best']['score']:g}</b>" in page and "--results" in page
    (tmp_path / "page/eval.html").write_text("mine")
    assert_refused(cli(*command), "would be overwritten")


def test_mistakes_on_a_case_worked_by_hand():
    tiny, medium, large = [20, 20, 10, 10, 0], [100, 100, 50, 40, 0], [400, 100, 200, 100, 0]
    hard, nothing = [700, 100, 50, 40, 0], [900, 100, 20, 20, 0]
    objects = [
        LabelledObject(tiny, "a"),
        LabelledObject(medium, "a"),
        LabelledObject(large, "b"),
        LabelledObject(hard, "a", difficult=True),
    ]
    samples = [Sample.of(Path("empty.png"), []), Sample.of(Path("busy.png"), objects)]
    boxes, scores = (
        np.array([nothing, large, medium, large, hard, tiny], float),
        np.array([0.9, 0.8, 0.7, 0.6, 0.6, 0.1]),
    )
    results = [Detections.none(CLASSES), Detections(boxes, scores, np.array([0, 1, 1, 1, 0, 0]), CLASSES)]
    mistakes = Mistakes(samples, results, score=0.5)
    assert mistakes.confusion == {("b", "b"): 1, ("a", "b"): 1, ("a", None): 1, (None, "a"): 1, (None, "b"): 1}
    assert mistakes.to_json()["worst"] == [{"image": "busy.png", "missed": 2, "false_alarms": 3}]
    assert {size: mean.ap50 for size, mean in mistakes.by_size.items()} == {
        "under 16": 100,  # the larger false alarm does not count here
        "32 to 96": 0,
        "96 and over": 100,
    }


def test_the_confusion_matrix_adds_up_to_the_counts():
    rng = np.random.default_rng(2)
    samples = labelled_images(rng, 20, difficult=0.1)
    results = detect(rng, samples, jitter=5)
    for found in results:
        found.labels[rng.random(len(found)) < 0.3] = 0
    confusion, counts = Mistakes(samples, results, 0.4).confusion, match_all(samples, results).counts(0.4)
    assert confusion["b", "a"] > 0 and sum(confusion[name, name] for name in CLASSES) == counts.hits
    assert sum(n for (labelled, _), n in confusion.items() if labelled) == counts.objects
    assert sum(n for (_, detected), n in confusion.items() if detected) == counts.hits + counts.false_alarms
    assert plots.confusion_matrix(Counter({(str(n), None): n for n in range(1, 30)})).startswith(b"\x89PNG")


def test_a_large_scene_is_shown_where_its_mistakes_are(tmp_path):
    write_picture(tmp_path / "scene.png", np.zeros((600, 4000, 3), np.uint8))
    sample = Sample.of(tmp_path / "scene.png", [LabelledObject([x, 300, 40, 20, 0], "a") for x in (100, 3500, 3900)])
    jpeg, caption = pictures.draw(ImageMistakes.of(sample, Detections.none(CLASSES)), ReadOptions())
    picture = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE)
    assert "from x 2976 to 4000" in caption and picture[290, 3500 - 2976] > 150
