"""The printed table, CSV, and measures on the ground."""

import csv
import io
import json
import sys

import numpy as np
import pytest
from diffdet import Detections, __version__
from diffdet.data import tables
from diffdet.data.drawing import annotate, write_picture
from diffdet.data.formats import GROUND_FIELDS, geojson
from diffdet.data.simulation import radar_scene
from diffdet.data.video import video_writer
from support import assert_refused, write_geotiff

SCENE = radar_scene(128, 256)[0]
HEADER = "image\tclass\tscore\tcx\tcy\tw\th\tangle\n"


def one_box(*box, name="ship"):
    return Detections(np.array([box], np.float32), np.ones(1, np.float32), np.zeros(1, np.int64), (name,))


def parse(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_version(cli, capfd):
    with pytest.raises(SystemExit) as stop:
        cli("--version")
    assert (stop.value.code, capfd.readouterr().out) == (0, f"diffdet {__version__}\n") and __version__[0].isdecimal()


def test_the_header_stays_out_of_a_pipe(cli, tmp_path, monkeypatch):
    write_picture(tmp_path / "a.png", SCENE)
    _, piped, err = cli("detect", tmp_path / "a.png")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert err.startswith(HEADER) and cli("detect", tmp_path / "a.png")[1] == HEADER + piped
    assert_refused(cli("detect", tmp_path / "a.png", "--stride", 2), "for video")


def test_csv_agrees_with_json_and_geojson(cli, tmp_path):
    scene, out = write_geotiff(tmp_path / "a.tif", SCENE), tmp_path / "out"
    write_picture(tmp_path / "b.png", SCENE)
    assert cli("detect", scene, "--out", out, "--format", "csv,json,geojson")[0] == 0
    rows = parse((out / "a.tif.csv").read_text())
    records = json.loads((out / "a.tif.json").read_text())["detections"]
    features = json.loads((out / "a.tif.geojson").read_text())["features"]
    for row, record, feature in zip(rows, records, features, strict=True):
        assert [float(row[name]) for name in tables.BOX_COLUMNS] == record["box"]
        assert [float(row[name]) for name in GROUND_FIELDS] == [feature["properties"][name] for name in GROUND_FIELDS]
        assert float(row["length_m"]) == pytest.approx(record["box"][2] / 2, abs=0.03)
    printed = parse(cli("detect", scene, tmp_path / "b.png", "--format", "csv")[1])
    assert (
        rows and printed[: len(rows)] == rows and [row["length_m"] for row in printed[len(rows) :]] == [""] * len(rows)
    )


def test_every_frames_row_has_its_time_and_steps(cli, tmp_path):
    with video_writer(tmp_path / "a.mp4", 10) as add:
        for _ in range(5):
            add(SCENE)
    command = ["detect", tmp_path / "a.mp4", "--stride", 2, "--deadline-ms", 0]
    code, _, err = cli(*command, "--out", tmp_path, "--format", "csv")
    rows = {(row["frame"], row["time"], row["steps"]) for row in parse((tmp_path / "a.mp4.csv").read_text())}
    assert code == 0 and rows == {("0", "0.0", "1"), ("2", "0.2", "1"), ("4", "0.4", "1")}
    assert "3 frames took over 0 ms, 3 of them with only one step" in err
    assert cli(*command, "--frames", 2)[1].endswith("\t0.200\t1\t\n")


@pytest.mark.parametrize("name", ["=1+1", "@a", "-a", "a\r=1", 'a,"b"\n'])
def test_names_stay_text(name):
    (row,) = parse(tables.HEADER + tables.csv_lines(tables.detection_rows(name, one_box(-1, 0, 2, 1, 0, name=name))))
    assert row["image"] == row["class"] == ("" if name[0] == "a" else "'") + name and row["cx"] == "-1.0"


@pytest.mark.parametrize(
    ("system", "transform", "box", "wanted"),
    [
        # On a UTM zone's meridian the grid points north, and its scale is 0.9996.
        ("EPSG:32633", (2, 0, 5e5, 0, -2, 0), (0, 0, 50, 10, np.radians(30)), (15, 0, 100.04, 20.01, 120)),
        # At 60 degrees north a degree is 55,800 m of longitude and 111,412 m of latitude, so the box's h is longer.
        ("EPSG:4326", (1e-4, 0, 190, 0, -1e-4, 60), (0, 0, 12, 10, 0), (-170, 60, 111.41, 66.96, 0)),
        ("EPSG:4326", (1e-4, 0, 180, 0, -1e-4, 60), (0, 0, 100, 10, 0), (-180, 60, 558.0, 111.41, 90)),
    ],
)
def test_measures_are_of_the_ground_not_of_the_map(tmp_path, system, transform, box, wanted):
    affine = pytest.importorskip("rasterio").Affine(*transform)
    path = write_geotiff(tmp_path / "a.tif", SCENE[:8, :8], crs=system, transform=affine)
    (feature,) = geojson(path, one_box(*box))["features"]
    assert [feature["properties"][name] for name in GROUND_FIELDS] == pytest.approx(wanted, abs=0.011)
    assert geojson(path, Detections.none(("ship",)))["features"] == []


def test_a_box_is_captioned_with_its_class():
    first, second = (annotate(SCENE, one_box(60, 40, 30, 10, 0, name=name)) for name in ("ship", "buoy"))
    assert (first[:40] != second[:40]).any()
