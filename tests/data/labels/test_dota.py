"""DOTA's text files."""

import numpy as np
import pytest
from diffdet import DiffdetError
from diffdet.data.labels import read_dataset
from label_files import (
    DOTA,
    assert_damage_is_handled,
    assert_layout_gives_the_ship,
    lay_out,
    read_one,
)
from support import write_dataset

CLEAN = "10 10 50 10 50 30 10 30 ship 0\n0 0 4.5 0 4.5 2 0 2 car 1\n"
LAYOUTS = {
    "dota in parts": {"val/images/part1/a.png": None, "val/labelTxt-v1.0/a.txt": DOTA, "train/b.png": None},
    "dota under a yaml file": {
        "valid/images/a.png": None,
        "valid/labelTxt/a.txt": DOTA,
        "data.yaml": "val: ../valid/images\nnames: [buoy, ship]",
        "README.roboflow.txt": "Exported today",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_object(tmp_path, layout):
    assert_layout_gives_the_ship(tmp_path, LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_file_never_gives_a_traceback_or_a_broken_box(tmp_path, layout):
    assert_damage_is_handled(tmp_path, LAYOUTS[layout])


def test_an_image_without_a_file_is_refused_even_under_a_yaml_file(tmp_path):
    with pytest.raises(DiffdetError, match=r"b\.png has no label file"):
        read_dataset(lay_out(tmp_path / "dota", {**LAYOUTS["dota under a yaml file"], "valid/images/b.png": None}))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.txt": DOTA, "a.jpg": None}, "share a name"),
    ],
)
def test_a_fault_is_named(tmp_path, files, cause):
    with pytest.raises(DiffdetError, match=cause):
        read_one(tmp_path, files)


@pytest.fixture
def read(tmp_path):
    write_dataset(tmp_path, count=1, side=128)

    def run(text):
        (tmp_path / "labelTxt" / "0.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_dataset(tmp_path)[0]

    return run


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "imagesource:GoogleEarth\ngsd:0.146\n" + CLEAN,
        "# Harbour survey, 2 objects\nx1,y1,x2,y2,x3,y3,x4,y4,class,difficult\n" + CLEAN.replace(" ", ","),
        CLEAN.replace(" ", "\t").replace("\n", "\n\n \n"),
        CLEAN.replace(" ", "; ").upper() + ";;;;\n",
        CLEAN.replace(" ", ";").replace(".", ","),
        CLEAN.replace("10 10 50 10 50 30 10 30", "10,10 50,10 50,30 10,30"),
        CLEAN.replace("ship 0", '"Ship"').rstrip(),
    ],
)
def test_files_as_people_save_them(read, text):
    sample = read(text)
    np.testing.assert_allclose(sample.boxes, [[30, 20, 40, 20, 0], [2.25, 1, 4.5, 2, 0]], atol=1e-9)
    assert (sample.names, sample.difficult.tolist()) == (("ship", "car"), [False, True])


@pytest.mark.parametrize(
    "line",
    [
        "1 2 3 4 ship",
        "1 2 3 4 5 6 7 x ship",
        "1 2 3 4 5 6 7 nan ship",
        "1 2 3 4 5 6 7 8 ship 0.9",
        "1 2 3 4 5 6 7 8 ship 0 1",
        "1 2 3 4 5 6 7 8 9 ship 0",
        "1,2,3,4,5,6,7,8,ship,red,0",
        "1,5,2,3,4,5,6,7,8,ship,0",
        "1 2 3 4 5 6 7 8 ship 0 1 2 3 4 5 6 7 8 ship 0",
        "(563,478),(630,573),1",
        "nan nan nan nan nan nan nan nan nan nan",
        "x1 x2 x3 x4 y1 y2 y3 y4 class",
        "ship",
        "0 0.1 0.1 0.2 0.1 0.2 0.2 0.1 0.2",
    ],
)
@pytest.mark.parametrize("before", ["", CLEAN])
def test_a_bad_line_is_named(read, before, line):
    with pytest.raises(DiffdetError, match=rf"0\.txt, line {len(before.splitlines()) + 1}"):
        read(before + line)


@pytest.mark.parametrize(
    ("ending", "name", "difficult"),
    [
        ("small vehicle 1", "small vehicle", True),
        ("storage tank", "storage tank", False),
        ("Boeing 737 0", "boeing 737", False),
    ],
)
def test_a_class_of_several_words(read, ending, name, difficult):
    sample = read(f"10 10 50 10 50 30 10 30 {ending}")
    assert (sample.names, sample.difficult.tolist()) == ((name,), [difficult])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_other_encodings_are_refused(read, encoding):
    with pytest.raises(DiffdetError, match=r"0\.txt"):
        read(CLEAN.encode(encoding))


def test_an_empty_file_is_an_image_without_objects(read):
    assert read("").boxes.shape == (0, 5)


@pytest.mark.parametrize(("gone", "cause"), [("images/0.png", "has no image"), ("labelTxt/0.txt", "no label file")])
def test_images_and_labels_must_pair(tmp_path, gone, cause):
    (write_dataset(tmp_path, count=2, side=128) / gone).unlink()
    with pytest.raises(DiffdetError, match=cause):
        read_dataset(tmp_path)


def test_real_dota_files(shared):
    counts = {s.image.stem: len(s.boxes) for s in read_dataset(shared / "data" / "formats" / "dota")}
    assert counts == {"P0706": 536, "P1888": 64}
