"""LabelMe's and X-AnyLabeling's JSON files."""

import base64

import cv2
import pytest
from diffdet import DiffdetError
from label_files import (
    HALVES,
    MASK,
    OUTLINE,
    XYXY,
    assert_damage_is_handled,
    assert_gives_the_upright_box,
    assert_layout_gives_the_ship,
    assert_mask_gives_the_ship,
    assert_polygon_gives_the_ship,
    bndbox,
    labelme,
    read_one,
    voc,
)

LABELME = labelme({"shape_type": "rotation", "points": OUTLINE, "direction": 0.5})
LAYOUTS = {
    "x-anylabeling": {"images/a.png": None, "images/a.json": LABELME},
    "labelme and its export": {"a.png": None, "a.json": LABELME, "a.xml": voc(bndbox(*XYXY))},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_object(tmp_path, layout):
    assert_layout_gives_the_ship(tmp_path, LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_file_never_gives_a_traceback_or_a_broken_box(tmp_path, layout):
    assert_damage_is_handled(tmp_path, LAYOUTS[layout])


def test_a_polygon_gives_the_smallest_rectangle_round_its_parts(tmp_path):
    files = {"a.json": labelme(*({"shape_type": "polygon", "points": half, "group_id": 0} for half in HALVES))}
    assert_polygon_gives_the_ship(tmp_path, files)


def test_a_box_without_an_angle_is_upright(tmp_path):
    files = {
        "a.json": labelme(
            {"shape_type": "rectangle", "points": [[85, 30], [35, 50]], "group_id": 1},
            {"shape_type": "point", "points": [[40, 40]], "group_id": 1},
        )
    }
    assert_gives_the_upright_box(tmp_path, files)


def test_a_mask_gives_the_smallest_rectangle_round_it(tmp_path):
    png = base64.b64encode(cv2.imencode(".png", MASK[10:70, 20:100] * 255)[1]).decode()
    shape = {"shape_type": "mask", "points": [[20, 10], [99, 69]], "mask": png}
    assert_mask_gives_the_ship(tmp_path, {"a.json": labelme(shape)})


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.json": labelme({"shape_type": "line", "points": OUTLINE[:2]})}, "shape 1: it is a line"),
        ({"a.json": labelme({"shape_type": "rotation", "points": OUTLINE[:2]})}, "shape 1: it has 2 points"),
        ({"a.json": labelme(imageWidth=100, imageHeight=200)}, "EXIF"),
        ({"a.json": LABELME[:-9]}, r"a\.json: "),
        ({"a.json": LABELME, "a.xml": "<annotation/>"}, "different objects"),
    ],
)
def test_a_fault_is_named(tmp_path, files, cause):
    with pytest.raises(DiffdetError, match=cause):
        read_one(tmp_path, files)
