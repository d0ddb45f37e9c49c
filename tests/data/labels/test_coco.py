"""COCO's annotation files."""

import json
import math

import numpy as np
import pytest
from diffdet import DiffdetError
from diffdet.data.labels import read_dataset
from label_files import (
    BBOX,
    BOX,
    DEGREES,
    HALVES,
    MASK,
    OUTLINE,
    assert_damage_is_handled,
    assert_gives_the_upright_box,
    assert_layout_gives_the_ship,
    assert_mask_gives_the_ship,
    assert_polygon_gives_the_ship,
    coco,
    lay_out,
    read_one,
    run_lengths,
)
from pycocotools.mask import encode

ROTATED = {"bbox": [*BOX[:4], -math.degrees(BOX[4])]}
LAYOUTS = {
    "detectron2": {"a.png": None, "labels.json": "\ufeff" + coco(**ROTATED)},
    "coco": {
        "val2017/a.png": None,
        "annotations/instances_val2017.json": coco(bbox=BBOX, segmentation=[OUTLINE.ravel().tolist()]),
        "annotations/instances_train2017.json": coco("b.png", **ROTATED),
    },
    "coco with a closed outline": {
        "a.png": None,
        "a.json": coco(bbox=BBOX, segmentation=[OUTLINE[[0, 1, 2, 3, 0]].ravel().tolist()]),
    },
    "coco with a rotated box and its outline": {
        "a.png": None,
        "a.json": coco(segmentation=[OUTLINE.ravel().tolist()], **ROTATED),
    },
    "coco with another machine's path": {"images/a.png": None, "result.json": coco("C:\\up\\a.png", **ROTATED)},
    "cvat's coco": {
        "images/default/a.png": None,
        "annotations/instances_default.json": coco(bbox=[35, 30, 50, 20], attributes={"rotation": DEGREES}),
    },
}
UPRIGHT = {
    "coco": {"a.json": coco(bbox=[35, 30, 50, 20], segmentation=[], attributes={"rotation": 0.0})},
    "coco's repeated box": {"a.json": coco(bbox=[35, 30, 50, 20], segmentation=[[35, 30, 85, 30, 85, 50, 35, 50]])},
    "detectron2's edges": {"a.json": coco(bbox=[35, 30, 85, 50], bbox_mode=0)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_object(tmp_path, layout):
    assert_layout_gives_the_ship(tmp_path, LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_file_never_gives_a_traceback_or_a_broken_box(tmp_path, layout):
    assert_damage_is_handled(tmp_path, LAYOUTS[layout])


def test_a_polygon_gives_the_smallest_rectangle_round_its_parts(tmp_path):
    files = {"a.json": coco(bbox=BBOX, segmentation=[half.ravel().tolist() for half in HALVES])}
    assert_polygon_gives_the_ship(tmp_path, files)


@pytest.mark.parametrize("writer", UPRIGHT)
def test_a_box_without_an_angle_is_upright(tmp_path, writer):
    assert_gives_the_upright_box(tmp_path, UPRIGHT[writer])


@pytest.mark.parametrize("compressed", [False, True])
def test_a_mask_gives_the_smallest_rectangle_round_it(tmp_path, compressed):
    counts = encode(np.asfortranarray(MASK))["counts"].decode() if compressed else run_lengths(MASK.T.ravel())
    assert_mask_gives_the_ship(
        tmp_path, {"a.json": coco(bbox=BBOX, segmentation={"size": [100, 200], "counts": counts})}
    )


def test_each_object_is_upright_or_oriented_by_itself(tmp_path):
    content = json.loads(coco(bbox=[35, 30, 50, 20]))
    diamond = {"bbox": [10, 10, 40, 40], "segmentation": [[30, 10, 40, 20, 50, 30, 30, 50, 10, 30]]}
    crowd = {"bbox": [1, 2, 3, 4], "iscrowd": 1, "segmentation": {"size": [100, 200], "counts": [9, 9, 19982]}}
    content["annotations"] += [{"image_id": 7, "category_id": 3, **fields} for fields in (diamond, crowd)]
    (sample,) = read_dataset(lay_out(tmp_path / "set", {"a.png": None, "a.json": json.dumps(content)}))
    assert (sample.upright.tolist(), sample.difficult.tolist()) == ([True, False, True], [False, False, True])


def test_an_upright_model_gets_the_box_round_the_outline_and_not_round_its_rectangle(tmp_path):
    triangle = coco(bbox=[10, 10, 80, 60], segmentation=[[10, 10, 90, 70, 40, 50]])
    (sample,) = read_dataset(lay_out(tmp_path / "set", {"a.png": None, "a.json": triangle}))
    assert abs(sample.boxes[0, 4]) > 0.5
    np.testing.assert_allclose(sample.as_upright().boxes, [[50, 40, 80, 60, 0]])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.json": coco(bbox=[0, 0, 9, 9], segmentation=[OUTLINE.ravel().tolist()])}, "upright box contradicts"),
        ({"a.json": coco(bbox=[*BOX[:4], DEGREES], segmentation=[OUTLINE.ravel().tolist()])}, "rotated box contra"),
        ({"a.json": coco(bbox=BOX.tolist())}, "may be radians"),
        ({"a.json": coco(bbox=BBOX, rbox=BOX.tolist())}, "'rbox' affects its shape"),
        ({"a.json": coco(bbox=[0.1, 0.2, 0.3, 0.4])}, "fractions of the image"),
        ({"a.json": coco(bbox=BBOX, segmentation={"size": [9, 9], "counts": [81]})}, "mask's size"),
        ({"a.json": coco(bbox=BBOX, segmentation={"size": [100, 200], "counts": [9, 99999]})}, "annotation 1"),
        ({"a.json": coco(bbox=[1, 2, 3])}, "annotation 1: its bbox"),
        ({"a.json": coco(category_id=9, **ROTATED)}, "annotation 1: the field or id 9"),
        ({"a.json": coco("b.png", **ROTATED)}, "lists b.png.*--images"),
        ({"a.json": "[]"}, "not a COCO annotation file"),
    ],
)
def test_a_fault_is_named(tmp_path, files, cause):
    with pytest.raises(DiffdetError, match=cause):
        read_one(tmp_path, files)
