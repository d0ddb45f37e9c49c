"""YOLO's text files, and the YAML file of their dataset."""

import numpy as np
import pytest
from diffdet import DiffdetError
from diffdet.data.labels import read_dataset
from label_files import (
    BOX,
    POLYGON,
    YOLO,
    assert_damage_is_handled,
    assert_gives_the_upright_box,
    assert_layout_gives_the_ship,
    assert_polygon_gives_the_ship,
    lay_out,
    read_one,
)

YAML = "path: /their/machine\ntrain: images/train\nval: images/val\nnames:\n  0: no\n  1: Ship\n"
LAYOUTS = {
    "yolo": {"images/val/a.png": None, "images/train/b.png": None, "labels/val/a.txt": YOLO, "data.yaml": YAML},
    "roboflow": {
        "valid/images/a.png": None,
        "valid/labels/a.txt": "\ufeffclass,x1,y1,x2,y2,x3,y3,x4,y4\r\n" + YOLO.replace(" ", ","),
        "data.yaml": "val: ../valid/images\nnames: [buoy, ship]",
    },
    "classes.txt": {"a.png": None, "a.txt": YOLO.replace(" ", "\t"), "classes.txt": "buoy\r\nship\r\n\r\n"},
    "cvat's darknet": {
        "obj_train_data/a.png": None,
        "obj_train_data/a.txt": YOLO,
        "obj.names": "buoy\nship",
        "train.txt": "data/obj_train_data/a.png",
    },
    "cvat's ultralytics": {
        "images/val/a.png": None,
        "labels/val/a.txt": YOLO,
        "val.txt": "data/images/val/a.png\n",
        "data.yaml": "path: .\nval: val.txt\nnames: {0: buoy, 1: ship}",
    },
    "yolo with a label file left beside its image": {
        "images/a.png": None,
        "images/a.txt": YOLO,
        "labels/README_en.txt": "Drawn on 2024-01-02 10:30",
        "labels/classes.txt": "buoy\nship",
        "classes.txt": "buoy\nship",
    },
    "yolo from numpy.savetxt": {
        "a.png": None,
        "a.txt": " ".join(f"{float(value):.18e}" for value in YOLO.split()),
        "classes.txt": "buoy\nship",
    },
    "yolo in another case": {"images/val/A.png": None, "labels/val/a.txt": YOLO, "data.yaml": YAML},
    "yolo with the image's suffix": {"images/val/a.png": None, "labels/val/a.png.txt": YOLO, "data.yaml": YAML},
    "yolo with decimal commas": {"a.png": None, "a.txt": YOLO.replace(".", ","), "classes.txt": "buoy\nship"},
    "yolo with a listed image": {
        "images/a.png": None,
        "images/b.png": None,
        "labels/a.txt": YOLO,
        "labels/b.txt": YOLO,
        "data.yaml": "train: &both [images/a.png]\nval: *both\nnames: [buoy, ship]",
    },
    "classes with a comment": {"a.png": None, "a.txt": YOLO, "classes.txt": "# my classes\nbuoy\nship"},
    "classes with numbers": {"a.png": None, "a.txt": YOLO, "classes.txt": "0: buoy\n1: ship"},
}
UPRIGHT = {
    "yolo": {"a.txt": "0 0.3 0.4 0.25 0.2", "classes.txt": "ship"},
    "yolo's pose": {"a.txt": "0 0.3 0.4 0.25 0.2 0.1 0.1", "a.yaml": "names: [ship]\nkpt_shape: [1, 2]"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_object(tmp_path, layout):
    assert_layout_gives_the_ship(tmp_path, LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_file_never_gives_a_traceback_or_a_broken_box(tmp_path, layout):
    assert_damage_is_handled(tmp_path, LAYOUTS[layout])


def test_a_polygon_gives_the_smallest_rectangle_round_its_parts(tmp_path):
    files = {"a.txt": "0 " + " ".join(map(str, (POLYGON / [200, 100]).ravel())), "classes.txt": "ship"}
    assert_polygon_gives_the_ship(tmp_path, files)


@pytest.mark.parametrize("writer", UPRIGHT)
def test_a_box_without_an_angle_is_upright(tmp_path, writer):
    assert_gives_the_upright_box(tmp_path, UPRIGHT[writer])


def test_an_image_without_a_file_is_background(tmp_path):
    samples = read_dataset(lay_out(tmp_path / "yolo", {**LAYOUTS["yolo"], "images/val/b.png": None}))
    assert [len(sample.boxes) for sample in samples] == [1, 0]


@pytest.mark.parametrize("level", ["[{0}, {0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}, {0}]}}"])
def test_a_yaml_file_of_aliases_is_refused(tmp_path, level):
    lines = [f"a{n + 1}: &a{n + 1} {level.format(f'*a{n}')}" for n in range(30)]
    content = "\n".join(["names: [ship]", "a0: &a0 {x: y}", *lines, "val: *a30"])
    with pytest.raises(DiffdetError, match="aliases"):
        read_dataset(lay_out(tmp_path, {"data.yaml": content}))


@pytest.mark.parametrize(
    "stray",
    [
        "labels/val/b.txt",
        "labels/val/license_2.txt",
        "labels/val/a.txt.txt",
        "labels/val/old/a.txt",
        "images/val/b.txt",
    ],
)
@pytest.mark.parametrize("given", ["data.yaml", "images/val"])
def test_a_label_file_without_an_image_is_refused(tmp_path, stray, given):
    with pytest.raises(DiffdetError, match=stray):
        read_dataset(lay_out(tmp_path / "set", {**LAYOUTS["yolo"], stray: YOLO}) / given)


@pytest.mark.parametrize("inside", ["data.yaml", "images/val"])
def test_a_yolo_dataset_by_its_file_or_its_split(tmp_path, inside):
    np.testing.assert_allclose(read_dataset(lay_out(tmp_path / "set", LAYOUTS["yolo"]) / inside)[0].boxes, [BOX])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.txt": "0 0.3 0.4 0.2 0.2 0.9", "classes.txt": "ship"}, "line 1: it has 6 fields"),
        ({"a.txt": "nan nan nan nan nan", "classes.txt": "ship"}, "line 1: a coordinate is not finite"),
        ({"a.txt": "class xmin ymin xmax ymax\n0 0.1 0.1 0.2 0.2", "classes.txt": "ship"}, "line 1"),
        ({"a.txt": YOLO, "a.yaml": "nc: 3\nnames: [buoy, ship]"}, "nc is 3"),
        ({"a.txt": YOLO, "a.yaml": "names: {0: a, 1: ship, 1: buoy}"}, "gives 1 a second value"),
        ({"a.txt": YOLO}, "line 1: .*YOLO labels need"),
        ({"a.txt": "\n" + YOLO, "classes.txt": "ship"}, "line 2: the dataset names no class 1"),
        ({"a.txt": "0 50 50 20 20", "classes.txt": "ship"}, "line 1: the coordinates are not fractions"),
    ],
)
def test_a_fault_is_named(tmp_path, files, cause):
    with pytest.raises(DiffdetError, match=cause):
        read_one(tmp_path, files)
