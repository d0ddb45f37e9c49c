"""What `diffdet detect` reads and writes, and its long runs."""

import json
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter

import cv2
import numpy as np
import pytest
from diffdet import Detector, Video
from diffdet.data import recording
from diffdet.data.formats import coco_category_ids
from diffdet.data.labels import read_dataset
from diffdet.data.simulation import radar_scene
from diffdet.data.video import video_writer
from diffdet.geometry import from_corners, iou
from pycocotools.coco import COCO
from support import assert_refused, edit_manifest, write_dataset

QUICK = ["--boxes", 40, "--steps", 1]


@pytest.fixture
def images(tmp_path):
    return write_dataset(tmp_path / "data", count=3, side=128) / "images"


@pytest.fixture
def clip(tmp_path):
    with video_writer(tmp_path / "vidéo.mp4", 10) as add:
        for seed in range(4):
            add(radar_scene(128, 256, seed)[0])
    return tmp_path / "vidéo.mp4"


def test_every_format_holds_the_same_boxes(cli, images, tmp_path):
    out, wanted = tmp_path / "out", Detector()(images / "1.png")
    assert cli("detect", f"{tmp_path}/**/*.png", "--out", out, "--format", "dota,yolo", "coco")[0] == 0
    lines = [line.split() for line in (out / "dota" / "Task1_ship.txt").read_text().splitlines() if line[0] == "1"]
    assert (out / "dota" / "Task1_car.txt").read_text() == ""
    np.testing.assert_allclose([float(line[1]) for line in lines], wanted.scores, atol=1e-5)
    shutil.copytree(images, out / "yolo" / "images")
    records = [record for record in json.loads((out / "coco.json").read_text()) if record["image_id"] == 1]
    for boxes in (
        from_corners([list(map(float, line[2:])) for line in lines]),
        read_dataset(out / "yolo" / "images")[1].boxes,
        from_corners([record["segmentation"] for record in records]),
    ):
        assert len(boxes) == len(wanted) > 0 and iou(boxes, wanted.boxes).diagonal().min() > 0.99


def test_coco_results_load_against_their_annotation_file(cli, images, tmp_path):
    listed = [{"id": 70 + n, "file_name": f"{n}.png"} for n in range(3)]
    content = {"info": {}, "images": listed, "categories": [{"id": 9, "name": "Ship"}], "annotations": []}
    annotations = tmp_path / "annotations.json"
    annotations.write_text(json.dumps(content))
    assert cli("detect", images, "--out", tmp_path, "--format", "coco", "--coco-ids", annotations)[0] == 0
    results = COCO(annotations).loadRes(str(tmp_path / "coco.json"))
    assert {(record["image_id"], record["category_id"]) for record in results.anns.values()} == {
        (70, 9),
        (71, 9),
        (72, 9),
    }
    assert coco_category_ids(["person", *"x" * 78, "toothbrush"])[10:12] == [11, 13]


def test_supervision_annotates_our_detections():
    supervision, image = pytest.importorskip("supervision"), radar_scene(128, 256)[0]
    detections = Detector()(image)
    converted = detections.to_supervision()
    np.testing.assert_array_equal(converted.data["xyxyxyxy"], detections.corners)
    assert (supervision.OrientedBoxAnnotator().annotate(image.copy(), converted) != image).any()
    assert len(detections.above(1).to_supervision()) == 0


def test_awkward_names_stay_apart_and_inside_the_folder(cli, images, tmp_path, bundle_copy):
    for old, new in (("0.png", "a b.png"), ("1.png", "a b.jpg"), ("2.png", "a_b.png")):
        (images / old).rename(images / new)
    edit_manifest(bundle_copy, classes=["../../a b", "b", "c", "d"])
    assert cli("detect", images, "--model", bundle_copy, "--out", tmp_path / "out", "--format", "dota", "yolo")[0] == 0
    lines = [line.split() for line in (tmp_path / "out/dota/Task1_.._.._a_b.txt").read_text().splitlines()]
    assert len({line[0] for line in lines}) == len(list((tmp_path / "out/yolo/labels").iterdir())) == 3
    assert {len(line) for line in lines} == {10}


def test_a_killed_run_resumes_and_gives_the_same_files(cli, tmp_path):
    images = write_dataset(tmp_path / "data", count=40, side=128) / "images"
    command = ["detect", images, "--format", "json", "dota", *QUICK, "--out"]
    process = subprocess.Popen([sys.executable, "-m", "diffdet", *map(str, command), tmp_path / "killed"])
    while len(list(tmp_path.glob("killed/*.json"))) < 3 and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    process.wait()
    code, _, err = cli(*command, tmp_path / "killed")
    assert code == cli(*command, tmp_path / "whole")[0] == 0 and "finished by an earlier run" in err
    for path in [*tmp_path.glob("whole/*.json"), tmp_path / "whole/dota/Task1_ship.txt"]:
        assert (tmp_path / "killed" / path.relative_to(tmp_path / "whole")).read_bytes() == path.read_bytes()


def test_what_changed_is_done_again(cli, images, tmp_path):
    command = ["detect", images, "--out", tmp_path / "out", *QUICK]
    cli(*command)
    shutil.copy(images / "0.png", images / "1.png")
    (tmp_path / "out" / "2.png.json").unlink()
    assert "in 2 images" in cli(*command)[2]
    assert "in 3 images" in cli(*command, "--score", 0.1)[2]
    other = shutil.copytree(images, tmp_path / "other")
    assert_refused(cli("detect", other, "--out", tmp_path / "out"), "would replace those of")


def test_the_summary_counts_by_class_and_tells_images_from_frames(cli, images, clip):
    _, table, err = cli("detect", images / "0.png", "--tile", 64, "--score", 0.01, *QUICK)
    counts = Counter(line.split("\t")[1] for line in table.splitlines())
    assert counts and all(re.search(rf"\b{name} {count}[,)]", err) for name, count in counts.items())
    assert re.search(rf"{counts.total()} detections in 1 image \(.*\); [\d.]+ s, [\d.]+ images per second", err)

    (images / "0.png").write_bytes(b"")
    code, _, err = cli("detect", images, clip, "--frames", 1, "--score", 1, *QUICK)
    assert code == 2 and "0 detections in 2 images and 1 frame; " in err and err.endswith("; 1 source failed\n")


def test_results_beside_their_inputs_resume_too(cli, images):
    assert cli("detect", images, "--out", images, *QUICK)[0] == 0
    assert cli("detect", images, "--out", images, *QUICK) == (
        0,
        "",
        "skipping 3 of 3 files, finished by an earlier run\n",
    )


def test_video_gives_a_line_for_each_frame_and_an_annotated_video(cli, clip, tmp_path):
    assert cli("detect", clip, "--out", tmp_path / "out", *QUICK)[0] == 0
    lines = list(map(json.loads, (tmp_path / "out" / "vidéo.mp4.jsonl").read_text().splitlines()))
    assert [line["frame"] for line in lines] == [0, 1, 2, 3] and all(line["detections"] for line in lines)
    with Video(tmp_path / "out" / "vidéo.mp4.detections.mp4") as annotated:
        assert (len(list(annotated)), annotated.rate) == (4, 10)
    assert_refused(cli("detect", clip, "--out", tmp_path / "out", "--format", "dota"), clip, "video")


@pytest.mark.parametrize("keep", [0, 300])
def test_a_damaged_video_is_named(cli, clip, tmp_path, keep):
    clip.write_bytes(clip.read_bytes()[:keep])
    code, _, err = cli("detect", clip, "--out", tmp_path / "out")
    assert code == 2 and f"cannot open {clip}" in err and not (tmp_path / "out").exists()


def test_a_camera_keeps_what_it_saw_when_it_is_stopped(cli, clip, tmp_path, monkeypatch):
    opener, annotate, drawn = cv2.VideoCapture, recording.annotate, threading.Semaphore(0)

    class CameraDouble:
        """Plays the clip, each frame once the last is drawn, and then its user presses Ctrl-C."""

        def __init__(self, index):
            self._capture = opener(str(clip))
            drawn.release()

        def __getattr__(self, name):
            return getattr(self._capture, name)

        def read(self):
            drawn.acquire(timeout=60)
            ok, frame = self._capture.read()
            if not ok:
                raise KeyboardInterrupt
            return ok, frame

    monkeypatch.setattr(cv2, "VideoCapture", CameraDouble)
    monkeypatch.setattr(recording, "annotate", lambda *given: drawn.release() or annotate(*given))
    for extra in ([], ["--frames", 2]):
        assert cli("detect", "camera:0", "--out", tmp_path, *QUICK, *extra)[0] == 0
    assert [len(path.read_text().splitlines()) for path in sorted(tmp_path.glob("camera-*.jsonl"))] == [4, 2]
