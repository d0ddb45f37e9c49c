"""`diffdet detect --out` loses no file: the user's, an earlier run's, or that of a run beside it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from diffdet import Video
from diffdet.data.drawing import write_picture
from diffdet.data.outputs import lock_folder
from diffdet.data.simulation import radar_scene
from diffdet.data.video import video_writer
from support import assert_refused, edit_manifest, write_dataset, write_geotiff

POOLED = ["--format", "coco", "dota", "yolo"]
SCENE = radar_scene(128, 128)[0]


@pytest.fixture
def detect(cli, tmp_path, monkeypatch):
    """Makes the images that do not exist, and detects in them with results in out/."""
    monkeypatch.chdir(tmp_path)

    def run(names, *options):
        for name in names:
            if not (tmp_path / name).exists():
                write_picture(tmp_path / name, SCENE)
        return cli("detect", *names, "--out", "out", "--steps", 1, *options)

    return run


def pooled_images(out):
    """What COCO, DOTA and YOLO each know, which must agree."""
    coco = {str(record["image_id"]) for record in json.loads((out / "coco.json").read_text())}
    dota = {line.split()[0] for path in (out / "dota").iterdir() for line in path.read_text().splitlines()}
    assert coco == dota == {path.stem for path in (out / "yolo" / "labels").iterdir()}
    return coco


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["coco.json", "yolo/labels/x.txt", "yolo/names.yaml", "dota/Task1_ship.txt"])
def test_the_users_own_files_are_kept(detect, tmp_path, name):
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_text("the user wrote this")
    assert_refused(detect(["x.png"], *POOLED), name, "did not write it")
    assert contents(tmp_path / "out") == {tmp_path / "out" / name: b"the user wrote this"}


def test_corrected_labels_are_kept(detect, tmp_path):
    detect(["x.png"], *POOLED)
    (tmp_path / "out/yolo/labels/x.txt").write_text("corrected")
    assert detect(["x.png", "y.png"], *POOLED)[0] == 0
    assert_refused(detect(["x.png"], *POOLED, "--seed", 1), "x.txt", "changed since")
    assert (tmp_path / "out/yolo/labels/x.txt").read_text() == "corrected"


def test_eval_replaces_its_own_results_and_no_labels(cli, tmp_path):
    dataset = write_dataset(tmp_path / "data", count=1, side=128)
    before = contents(dataset)
    assert_refused(cli("eval", dataset, "--json", dataset / "labelTxt" / "0.txt"), "0.txt", "would be overwritten")
    assert contents(dataset) == before
    for seed in (1, 2):
        assert cli("eval", dataset, "--json", tmp_path / "ap.json", "--seed", seed)[0] == 0
        assert json.loads((tmp_path / "ap.json").read_text())["seed"] == seed


def test_later_runs_add_to_the_pooled_files_and_keep_stems_apart(detect, tmp_path):
    for names in (["c/x.jpg"], ["d/x.png"], ["d/y.png"], ["e/X.bmp"]):
        assert detect(names, *POOLED)[0] == 0
    assert pooled_images(tmp_path / "out") == {"x", "x.png", "y", "X.bmp"}
    before = (tmp_path / "out/coco.json").read_text()
    assert "skipping 1 of 1 file, finished" in detect(["c/x.jpg"], *POOLED)[2]
    assert detect(["c/x.jpg", "d/x.png"], *POOLED)[0] == 0  # from another common folder
    renamed = before.replace('"file_name": "x.jpg"', '"file_name": "c/x.jpg"')
    renamed = renamed.replace('"file_name": "x.png"', '"file_name": "d/x.png"')
    assert (tmp_path / "out/coco.json").read_text() == renamed


def test_results_outlast_their_input_and_follow_it_when_it_moves(detect, tmp_path):
    detect(["c/x.png"], *POOLED)
    before = (tmp_path / "out/coco.json").read_text()
    (tmp_path / "c").rename(tmp_path / "moved")
    assert "skipping 1 of 1 file, finished" in detect(["moved/x.png"], *POOLED)[2]
    shutil.rmtree(tmp_path / "moved")
    assert_refused(detect(["d/x.png"], *POOLED), "would replace those of", "moved")
    assert (tmp_path / "out/coco.json").read_text() == before


def test_two_models_classes_are_not_pooled(detect, bundle_copy):
    classes = json.loads((bundle_copy / "manifest.json").read_text())["classes"]
    edit_manifest(bundle_copy, classes=classes[::-1])
    detect(["x.png"], *POOLED)
    assert_refused(detect(["y.png"], *POOLED, "--model", bundle_copy), "other classes")
    assert detect(["x.png", "y.png"], *POOLED, "--model", bundle_copy)[0] == 0


def test_two_runs_at_once_lock_folders(detect, tmp_path):
    detect(["x.png"], *POOLED)
    results = []
    second = threading.Thread(target=lambda: results.append(detect(["y.png"], *POOLED)))
    with lock_folder(tmp_path / "out"):
        second.start()
        second.join(2)
        assert second.is_alive() and pooled_images(tmp_path / "out") == {"x"}
    second.join()
    assert results[0][0] == 0 and pooled_images(tmp_path / "out") == {"x", "y"}


def test_a_changed_sidecar_is_a_change(detect, tmp_path):
    write_geotiff(tmp_path / "a.tif", SCENE)
    longitudes = []
    for longitude in (10, 120):
        (tmp_path / "a.tif.aux.xml").write_text(
            f"<PAMDataset><SRS>EPSG:4326</SRS><GeoTransform>{longitude},1e-4,0,50,0,-1e-4</GeoTransform></PAMDataset>"
        )
        assert detect(["a.tif"], "--format", "geojson")[0] == 0
        feature = json.loads((tmp_path / "out/a.tif.geojson").read_text())["features"][0]
        longitudes.append(round(feature["geometry"]["coordinates"][0][0][0]))
    assert longitudes == [10, 120]


def test_our_own_pictures_are_no_inputs(detect, cli, tmp_path):
    detect(["x.png"])
    assert "in 1 image (" in cli("detect", "**/*")[2]
    assert "in 1 image (" in cli("detect", "x.png", "out/x.png.detections.jpg")[2]
    assert_refused(cli("detect", "out/x.png.detections.jpg"), "diffdet drew")


def test_an_over_long_name_fails_alone(detect, cli, tmp_path):
    code, _, err = detect(["a/" + "n" * 247 + ".png", "x.png"])
    assert code == 2 and "too long" in err and (tmp_path / "out/x.png.json").exists()
    assert_refused(cli("detect", "n" * 300 + ".png"), "does not exist")


def test_any_name_keeps_the_table_and_the_files_whole(detect, cli, tmp_path):
    names = ["a\tb.png", "a\nb.png", os.fsdecode(b"caf\xe9.png")]
    assert detect(names, *POOLED, "json", "picture")[0] == 0
    assert [json.loads((tmp_path / f"out/{name}.json").read_text())["image"] for name in names] == names
    rows = [line.split("\t") for line in cli("detect", *names)[1].splitlines()]
    assert {len(row) for row in rows} == {8} and {row[0] for row in rows} == {r"a\tb.png", r"a\nb.png", r"caf\xe9.png"}
    write_geotiff(tmp_path / "a.tif", SCENE).rename(os.fsdecode(b"caf\xe9.tif"))
    assert_refused(cli("detect", os.fsdecode(b"caf\xe9.tif")), r"caf\xe9.tif", "not UTF-8")


def test_the_levels_in_the_json_give_the_same_result_again(detect, tmp_path):
    write_geotiff(tmp_path / "a.tif", 20 * np.log10(SCENE[..., :1] / np.float32(255)))
    detect(["a.tif", "x.png"])
    assert json.loads((tmp_path / "out/x.png.json").read_text())["levels"] is None
    first = json.loads((tmp_path / "out/a.tif.json").read_text())
    assert first["encoding"] == "decibels" and first["levels"][0] < -20 and first["detections"]
    assert detect(["a.tif"], "--levels", "{},{}".format(*first["levels"]), "--encoding", "decibels")[0] == 0
    assert json.loads((tmp_path / "out/a.tif.json").read_text()) == first


@pytest.fixture
def clip(tmp_path):
    with video_writer(tmp_path / "clip.mp4", 10) as add:
        for _ in range(3):
            add(SCENE)
    return tmp_path / "clip.mp4"


def test_a_band_that_a_video_lacks_is_one_line(cli, clip):
    assert_refused(cli("detect", clip, "--bands", 4), clip, "no band 4")


def test_a_video_that_is_cut_short_is_never_called_finished(detect, clip, tmp_path):
    clip.write_bytes(clip.read_bytes()[:-3])
    for _ in range(2):
        code, _, err = detect(["clip.mp4"])
        assert code == 2 and "cut short" in err
        assert len((tmp_path / "out/clip.mp4.jsonl").read_text().splitlines()) == 2


CAMERA_DOUBLE = """
import sys, time, cv2
from diffdet.cli import main
from diffdet.data.simulation import radar_scene

class CameraDouble:
    def __init__(self, index): self.frame = radar_scene(128, 128)[0]
    def isOpened(self): return True
    def get(self, name): return 10
    def read(self): time.sleep(0.1); return True, self.frame
    def release(self): pass

cv2.VideoCapture = CameraDouble
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_cameras_results_are_on_disk_as_they_come(tmp_path, stop):
    def times():
        lines = (tmp_path / "camera-1.jsonl").read_text().split("\n")[:-1] if any(tmp_path.glob("*.jsonl")) else []
        return [json.loads(line)["time"] for line in lines]

    with subprocess.Popen([sys.executable, "-c", CAMERA_DOUBLE, "detect", "camera:0", "--out", tmp_path]) as process:
        while sum(seconds > 1 for seconds in times()) < 3 and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(stop)
    assert process.returncode == (0 if stop == signal.SIGTERM else -stop)
    with Video(tmp_path / "camera-1.detections.mp4") as film:
        frames = len(list(film))
    assert frames >= (len(times()) - 1 if stop == signal.SIGTERM else 1)
