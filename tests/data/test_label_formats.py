"""Every format gives the same objects, in each layout that its users keep."""

import base64
import json
import math
import random
import re
import shutil
from contextlib import suppress

import cv2
import numpy as np
import pytest
from diffdet import DiffdetError
from diffdet.data.labels import choose_classes, read_dataset
from diffdet.geometry import corners, iou
from pycocotools.mask import encode

BOX = np.array([60, 40, 50, 20, 0.5])
OUTLINE = corners(BOX)
EDGES = [*OUTLINE.min(0), *OUTLINE.max(0)]
BBOX = [*OUTLINE.min(0), *np.ptp(OUTLINE, axis=0)]
POLYGON = np.vstack([OUTLINE, (OUTLINE + np.roll(OUTLINE, -1, 0)) / 2])[[0, 4, 1, 5, 2, 6, 3, 7]]
DEGREES = math.degrees(BOX[4])
DOTA = " ".join(map(str, OUTLINE.ravel())) + " ship 0\n"
YOLO = "1 " + " ".join(map(str, (OUTLINE / [200, 100]).ravel())) + "\n"


def tags(names, values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in zip(names.split(), values, strict=True))


def voc(box):
    return f"<annotation><object><name>Ship</name><difficult>0</difficult>{box}</object></annotation>"


def coco(name="a.png", **annotation):
    annotations = [{"image_id": 7, "category_id": 3, **annotation}]
    images, categories = [{"id": 7, "file_name": name}], [{"id": 3, "name": "Ship"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def labelme(*shapes, **fields):
    shapes = [{"label": "Ship", **own, "points": np.asarray(own["points"]).tolist()} for own in shapes]
    return json.dumps({"shapes": shapes, "imageWidth": 200, "imageHeight": 100, **fields})


def cvat(shapes, name="a.png"):
    return f'<annotations><image id="0" name="{name}" width="200" height="100">{shapes}</image></annotations>'


def bndbox(*edges):
    return f"<bndbox>{tags('xmin ymin xmax ymax', edges)}</bndbox>"


def pairs(points, separator=";"):
    return separator.join(f"{x},{y}" for x, y in points)


UNTURNED = bndbox(35, 30, 85, 50)
CVAT_BOX = f'<box label="Ship" xtl="35" ytl="30" xbr="85" ybr="50" rotation="{DEGREES}"/>'
LABELME = labelme({"shape_type": "rotation", "points": OUTLINE, "direction": 0.5})
FAIR1M = (
    "<annotation><size><width>200</width><height>100</height></size><objects><object><coordinate>pixel</coordinate>"
    "<type>rectangle</type><possibleresult><name>Ship</name></possibleresult>"
    f"<points><point>{pairs(OUTLINE[[0, 1, 2, 3, 0]], '</point><point>')}</point></points>"
    "</object></objects></annotation>"
)
ROLABELIMG = voc(f"<robndbox>{tags('cx cy w h angle', BOX)}</robndbox>")
_DIOR = " ".join(f"{a}_{c}" for c in ("left_top", "right_top", "right_bottom", "left_bottom") for a in "xy")
DIOR = voc(f"<robndbox>{tags(_DIOR, OUTLINE.ravel())}</robndbox><angle>29</angle>")
SSDD = voc(f"<rotated_bndbox>{tags('x1 y1 x2 y2 x3 y3 x4 y4', OUTLINE.ravel())}</rotated_bndbox>")
_MBOX = tags("mbox_cx mbox_cy mbox_w mbox_h mbox_ang", BOX)
HRSC = f"<HRSC_Image><HRSC_Objects><HRSC_Object>{_MBOX}</HRSC_Object></HRSC_Objects></HRSC_Image>"
ROTATED = {"bbox": [*BOX[:4], -math.degrees(BOX[4])]}
YAML = "path: /their/machine\ntrain: images/train\nval: images/val\nnames:\n  0: no\n  1: Ship\n"
LAYOUTS = {
    "rolabelimg": {"a.png": None, "a.xml": ROLABELIMG},
    "as saved on Windows": {"A.PNG": None, "a.XML": "\ufeff" + ROLABELIMG.upper().replace("><", ">\r\n<")},
    "ssdd": {"JPEGImages/a.jpg": None, "Annotations/a.xml": SSDD},
    "dior": {
        "JPEGImages-test/a.jpg": None,
        "JPEGImages-trainval/b.jpg": None,
        "Annotations/Oriented Bounding Boxes/a.xml": DIOR,
        "Annotations/Oriented Bounding Boxes/b.xml": "<annotation/>",
        "Annotations/Horizontal Bounding Boxes/a.xml": "<annotation/>",
        "ImageSets/Main/test.txt": "a\r\n\r\n",
    },
    "hrsc": {"AllImages/a.bmp": None, "Annotations/a.xml": HRSC},
    "yolo": {"images/val/a.png": None, "images/train/b.png": None, "labels/val/a.txt": YOLO, "data.yaml": YAML},
    "roboflow": {
        "valid/images/a.png": None,
        "valid/labels/a.txt": "\ufeffclass,x1,y1,x2,y2,x3,y3,x4,y4\r\n" + YOLO.replace(" ", ","),
        "data.yaml": "val: ../valid/images\nnames: [buoy, ship]",
    },
    "classes.txt": {"a.png": None, "a.txt": YOLO.replace(" ", "\t"), "classes.txt": "buoy\r\nship\r\n\r\n"},
    "detectron2": {"a.png": None, "labels.json": "\ufeff" + coco(**ROTATED)},
    "coco": {
        "val2017/a.png": None,
        "annotations/instances_val2017.json": coco(bbox=BBOX, segmentation=[OUTLINE.ravel().tolist()]),
        "annotations/instances_train2017.json": coco("b.png", **ROTATED),
    },
    "splits": {"val/a.png": None, "val/a.xml": DIOR, "train/b.png": None},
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
    "cvat's voc": {
        "JPEGImages/day 1/a.png": None,
        "Annotations/day 1/a.xml": voc(
            f"{UNTURNED}<attributes><attribute>{tags('name value', ['colour', 'red'])}</attribute>"
            f"<attribute>{tags('name value', ['rotation', DEGREES])}</attribute></attributes>"
        ),
        "ImageSets/Main/default.txt": "day 1/a",
        "labelmap.txt": "Ship:::",
    },
    "cvat's xml": {"images/a.png": None, "annotations.xml": cvat(f'<tag label="day"/>{CVAT_BOX}')},
    "cvat's project": {
        "images/Validation/a.png": None,
        "annotations.xml": cvat(CVAT_BOX).replace(
            "<image ", '<image subset="Train" name="b.png"/><image subset="Validation" '
        ),
    },
    "cvat's ellipse": {
        "a.png": None,
        "annotations.xml": cvat(f'<ellipse label="ship" cx="60" cy="40" rx="25" ry="10" rotation="{DEGREES}"/>'),
    },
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
    "x-anylabeling": {"images/a.png": None, "images/a.json": LABELME},
    "labelme and its export": {"a.png": None, "a.json": LABELME, "a.xml": voc(bndbox(*EDGES))},
    "fair1m": {"validation/images/a.tif": None, "validation/labelXml/a.xml": FAIR1M, "train/b.png": None},
    "hrsc as it unpacks": {
        "HRSC2016/FullDataSet/AllImages/a.bmp": None,
        "HRSC2016/FullDataSet/AllImages/b.bmp": None,
        "HRSC2016/FullDataSet/Annotations/a.xml": HRSC,
        "HRSC2016/FullDataSet/sysdata.xml": "<HRSC_DataSet/>",
        "HRSC2016/ImageSets/val.txt": "a",
        "HRSC2016/Test/AllImages/c.bmp": None,
    },
    "dota in parts": {"val/images/part1/a.png": None, "val/labelTxt-v1.0/a.txt": DOTA, "train/b.png": None},
    "dota under a yaml file": {
        "valid/images/a.png": None,
        "valid/labelTxt/a.txt": DOTA,
        "data.yaml": "val: ../valid/images\nnames: [buoy, ship]",
        "README.roboflow.txt": "Exported today",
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
_HALVES = POLYGON[[0, 1, 5, 6]], POLYGON[[1, 2, 4, 5]]
POLYGONS = {
    "yolo": {"a.txt": "0 " + " ".join(map(str, (POLYGON / [200, 100]).ravel())), "classes.txt": "ship"},
    "coco": {"a.json": coco(bbox=BBOX, segmentation=[half.ravel().tolist() for half in _HALVES])},
    "voc": {"a.xml": voc(f"<polygon>{tags(' '.join(f'x{n} y{n}' for n in range(1, 9)), POLYGON.ravel())}</polygon>")},
    "labelme": {"a.json": labelme(*({"shape_type": "polygon", "points": half, "group_id": 0} for half in _HALVES))},
    "cvat": {
        "a.xml": cvat("".join(f'<polygon label="ship" points="{pairs(half)}" group_id="1"/>' for half in _HALVES))
    },
}
UPRIGHT = {
    "yolo": {"a.txt": "0 0.3 0.4 0.25 0.2", "classes.txt": "ship"},
    "yolo's pose": {"a.txt": "0 0.3 0.4 0.25 0.2 0.1 0.1", "a.yaml": "names: [ship]\nkpt_shape: [1, 2]"},
    "voc": {"a.xml": voc(f"{UNTURNED}<part><name>bow</name>{bndbox(1, 2, 3, 4)}</part><angle>0</angle>")},
    "coco": {"a.json": coco(bbox=[35, 30, 50, 20], segmentation=[], attributes={"rotation": 0.0})},
    "coco's repeated box": {"a.json": coco(bbox=[35, 30, 50, 20], segmentation=[[35, 30, 85, 30, 85, 50, 35, 50]])},
    "detectron2's edges": {"a.json": coco(bbox=[35, 30, 85, 50], bbox_mode=0)},
    "cvat": {"a.xml": cvat(CVAT_BOX.replace(f' rotation="{DEGREES}"', ""))},
    "labelme": {
        "a.json": labelme(
            {"shape_type": "rectangle", "points": [[85, 30], [35, 50]], "group_id": 1},
            {"shape_type": "point", "points": [[40, 40]], "group_id": 1},
        )
    },
}


def lay_out(folder, files, shape=(100, 200)):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            cv2.imwrite(str(folder / name), np.zeros(shape, np.uint8))
        else:
            (folder / name).write_bytes(content.encode())
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_object(tmp_path, layout):
    (sample,) = read_dataset(lay_out(tmp_path / "set", LAYOUTS[layout]))
    np.testing.assert_allclose(sample.boxes, [BOX])
    assert (sample.image.stem.lower(), sample.names, sample.difficult.tolist()) == ("a", ("ship",), [False])
    assert sample.upright.tolist() == [False]


@pytest.mark.parametrize("writer", POLYGONS)
def test_a_polygon_gives_the_smallest_rectangle_round_its_parts(tmp_path, writer):
    (sample,) = read_dataset(lay_out(tmp_path / "set", {"a.png": None, **POLYGONS[writer]}))
    np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-4)
    assert sample.upright.tolist() == [False]


@pytest.mark.parametrize("writer", UPRIGHT)
def test_a_hull_is_upright(tmp_path, writer):
    (sample,) = read_dataset(lay_out(tmp_path / "set", {"a.png": None, **UPRIGHT[writer]}))
    np.testing.assert_allclose(sample.boxes, [[60, 40, 50, 20, 0]], atol=1e-9)
    assert sample.upright.tolist() == [True]


@pytest.mark.parametrize("writer", ["coco's runs", "coco's text", "cvat", "labelme"])
def test_a_mask_gives_the_smallest_rectangle_round_it(tmp_path, writer):
    def runs(pixels):
        return np.diff([0, *np.flatnonzero(np.diff(pixels, prepend=0)), len(pixels)]).tolist()

    mask = cv2.fillPoly(np.zeros((100, 200), np.uint8), [np.round(OUTLINE - 0.5).astype(np.int32)], 1)
    crop, packed = mask[10:70, 20:100], encode(np.asfortranarray(mask))["counts"].decode()
    png = base64.b64encode(cv2.imencode(".png", crop * 255)[1]).decode()
    rle = ", ".join(map(str, runs(crop.ravel())))
    files = {
        "coco's runs": {"a.json": coco(bbox=BBOX, segmentation={"size": [100, 200], "counts": runs(mask.T.ravel())})},
        "coco's text": {"a.json": coco(bbox=BBOX, segmentation={"size": [100, 200], "counts": packed})},
        "cvat": {"a.xml": cvat(f'<mask label="ship" rle="{rle}" left="20" top="10" width="80" height="60"/>')},
        "labelme": {"a.json": labelme({"shape_type": "mask", "points": [[20, 10], [99, 69]], "mask": png})},
    }
    (sample,) = read_dataset(lay_out(tmp_path / "set", {"a.png": None, **files[writer]}))
    assert iou(sample.boxes, [BOX]).item() > 0.8
    np.testing.assert_allclose(sample.boxes[0, [0, 1, 4]], BOX[[0, 1, 4]], rtol=0.05)


def test_each_object_is_upright_or_oriented_by_itself(tmp_path):
    content = json.loads(coco(bbox=[35, 30, 50, 20]))
    diamond = {"bbox": [10, 10, 40, 40], "segmentation": [[30, 10, 40, 20, 50, 30, 30, 50, 10, 30]]}
    crowd = {"bbox": [1, 2, 3, 4], "iscrowd": 1, "segmentation": {"size": [100, 200], "counts": [9, 9, 19982]}}
    content["annotations"] += [{"image_id": 7, "category_id": 3, **own} for own in (diamond, crowd)]
    (sample,) = read_dataset(lay_out(tmp_path / "set", {"a.png": None, "a.json": json.dumps(content)}))
    assert (sample.upright.tolist(), sample.difficult.tolist()) == ([True, False, True], [False, False, True])


def test_an_upright_model_gets_the_hull_of_the_outline_and_not_of_its_rectangle(tmp_path):
    triangle = coco(bbox=[10, 10, 80, 60], segmentation=[[10, 10, 90, 70, 40, 50]])
    (sample,) = read_dataset(lay_out(tmp_path / "set", {"a.png": None, "a.json": triangle}))
    assert abs(sample.boxes[0, 4]) > 0.5
    np.testing.assert_allclose(sample.as_upright().boxes, [[50, 40, 80, 60, 0]])


@pytest.mark.parametrize(("encoding", "name"), [("GBK", "货船"), ("Shift_JIS", "船"), ("UTF-16", "ü"), ("cp1251", "ж")])
def test_xml_is_decoded_as_it_declares(tmp_path, encoding, name):
    content = f'<?xml version="1.0" encoding="{encoding}"?>{DIOR.replace("Ship", name)}'
    (lay_out(tmp_path / "set", {"a.png": None}) / "a.xml").write_bytes(content.encode(encoding))
    assert read_dataset(tmp_path / "set")[0].names == (name,)


def test_xml_reads_no_other_file(tmp_path):
    (tmp_path / "other").write_text("private")
    content = f'<!DOCTYPE a [<!ENTITY e SYSTEM "{(tmp_path / "other").as_uri()}">]>{DIOR.replace("Ship", "&e;")}'
    with pytest.raises(DiffdetError, match="not well-formed"):
        read_dataset(lay_out(tmp_path / "set", {"a.png": None, "a.xml": content}))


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


def test_only_in_yolo_is_an_image_without_a_file_background(tmp_path):
    samples = read_dataset(lay_out(tmp_path / "yolo", {**LAYOUTS["yolo"], "images/val/b.png": None}))
    assert [len(sample.boxes) for sample in samples] == [1, 0]
    with pytest.raises(DiffdetError, match=r"b\.png has no label file"):
        read_dataset(lay_out(tmp_path / "dota", {**LAYOUTS["dota under a yaml file"], "valid/images/b.png": None}))


@pytest.mark.parametrize("files", [["images/train/a.png", "labelTxt/train/a.txt"], ["train/a.png", "train/a.txt"]])
def test_the_training_split_is_never_taken_for_validation(tmp_path, files):
    with pytest.raises(DiffdetError, match="no split 'val'"):
        read_dataset(lay_out(tmp_path / "set", dict(zip(files, [None, DOTA], strict=True))))


@pytest.mark.parametrize("inside", ["data.yaml", "images/val"])
def test_a_yolo_dataset_by_its_file_or_its_split(tmp_path, inside):
    np.testing.assert_allclose(read_dataset(lay_out(tmp_path / "set", LAYOUTS["yolo"]) / inside)[0].boxes, [BOX])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.xml": ROLABELIMG[:-9]}, r"a\.xml is not well-formed"),
        ({"a.xml": ROLABELIMG.replace("0.5<", "45<")}, "object 1: its angle, 45, is not in radians"),
        ({"a.xml": ROLABELIMG.replace("<cy>40.0</cy>", "")}, "object 1: it has no <cy>"),
        ({"a.xml": "<annotations/>"}, "lists no images"),
        ({"a.xml": "<doc/>"}, "is a <doc>"),
        ({"a.xml": FAIR1M.replace(">200<", ">300<")}, "declares an image of 300 x 100, but it is 200 x 100"),
        ({"a.xml": FAIR1M.replace("pixel", "geodegree")}, "in geodegree"),
        ({"a.xml": FAIR1M.replace("</name>", "</name><name>buoy</name>")}, "several <name>"),
        ({"a.xml": voc(UNTURNED + "<angle>29</angle>")}, "'angle' bears on its shape"),
        ({"a.xml": voc(UNTURNED + "<rotated_bndbox><t>1</t></rotated_bndbox>")}, "'rotated_bndbox' bears"),
        ({"a.xml": voc(UNTURNED + bndbox(1, 2, 3, 4))}, "several <xmin>"),
        ({"a.xml": voc(bndbox(85, 30, 35, 50))}, "size is negative"),
        ({"a.xml": voc(bndbox(300, 30, 350, 50))}, "wholly outside a.png"),
        ({"a.xml": DIOR.replace("<robndbox>", bndbox(100, 9, 150, 50) + "<robndbox>")}, "upright box contradicts"),
        ({"a.xml": f"<annotation><item>{UNTURNED}</item></annotation>"}, "in no <object>"),
        ({"a.xml": cvat(CVAT_BOX).replace('"100"', '"50"')}, "declares an image of 200 x 50"),
        ({"a.xml": cvat('<polyline label="ship" points="1,2;3,4"/>')}, "line 1: it is a <polyline>"),
        ({"a.xml": "<annotations><track/></annotations>"}, "CVAT for images"),
        ({"a.json": labelme({"shape_type": "line", "points": OUTLINE[:2]})}, "shape 1: it is a line"),
        ({"a.json": labelme({"shape_type": "rotation", "points": OUTLINE[:2]})}, "shape 1: it has 2 points"),
        ({"a.json": labelme(imageWidth=100, imageHeight=200)}, "EXIF"),
        ({"a.json": LABELME[:-9]}, r"a\.json: "),
        ({"a.json": LABELME, "a.xml": "<annotation/>"}, "different objects"),
        ({"a.json": coco(bbox=[0, 0, 9, 9], segmentation=[OUTLINE.ravel().tolist()])}, "upright box contradicts"),
        ({"a.json": coco(bbox=[*BOX[:4], DEGREES], segmentation=[OUTLINE.ravel().tolist()])}, "rotated box contra"),
        ({"a.json": coco(bbox=BOX.tolist())}, "may be radians"),
        ({"a.json": coco(bbox=BBOX, rbox=BOX.tolist())}, "'rbox' bears on its shape"),
        ({"a.json": coco(bbox=[0.1, 0.2, 0.3, 0.4])}, "shares of the image"),
        ({"a.json": coco(bbox=BBOX, segmentation={"size": [9, 9], "counts": [81]})}, "mask's size"),
        ({"a.json": coco(bbox=BBOX, segmentation={"size": [100, 200], "counts": [9, 99999]})}, "annotation 1"),
        ({"a.txt": "0 0.3 0.4 0.2 0.2 0.9", "classes.txt": "ship"}, "line 1: it has 6 fields"),
        ({"a.txt": "nan nan nan nan nan", "classes.txt": "ship"}, "line 1: a coordinate is not finite"),
        ({"a.txt": "class xmin ymin xmax ymax\n0 0.1 0.1 0.2 0.2", "classes.txt": "ship"}, "line 1"),
        ({"a.txt": YOLO, "a.yaml": "nc: 3\nnames: [buoy, ship]"}, "nc is 3"),
        ({"a.txt": YOLO, "a.yaml": "names: {0: a, 1: ship, 1: buoy}"}, "gives 1 a second value"),
        ({"a.txt": DOTA, "a.jpg": None}, "share a name"),
        ({"a.txt": YOLO}, "line 1: .*YOLO labels need"),
        ({"a.txt": "\n" + YOLO, "classes.txt": "ship"}, "line 2: the dataset names no class 1"),
        ({"a.txt": "0 50 50 20 20", "classes.txt": "ship"}, "line 1: the coordinates are not shares"),
        ({"a.json": coco(bbox=[1, 2, 3])}, "annotation 1: its bbox"),
        ({"a.json": coco(category_id=9, **ROTATED)}, "annotation 1: the field or id 9"),
        ({"a.json": coco("b.png", **ROTATED)}, "lists b.png.*--images"),
        ({"a.json": "[]"}, "not a COCO annotation file"),
    ],
)
def test_a_fault_is_named(tmp_path, files, cause):
    with pytest.raises(DiffdetError, match=cause):
        read_dataset(lay_out(tmp_path / "set", {"a.png": None, **files}))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_file_never_gives_a_traceback_or_a_broken_box(tmp_path, layout):
    folder, rng = lay_out(tmp_path / "set", LAYOUTS[layout]), random.Random(0)
    texts = {name: content for name, content in LAYOUTS[layout].items() if content}
    for _ in range(25):
        name = rng.choice(list(texts))
        tokens = re.findall(r"[\w.]+|.", texts[name], re.DOTALL)
        tokens[rng.randrange(len(tokens))] = rng.choice(["", "null", "NaN", "1e999", "[]", "{}", "-1", "x", "\0", "/"])
        lay_out(folder, {**texts, name: "".join(tokens)})
        with suppress(DiffdetError):
            for sample in read_dataset(folder):
                assert np.isfinite(sample.boxes).all() and (sample.boxes[:, 2:4] >= 0).all()


def test_a_split_that_does_not_exist_is_not_replaced(tmp_path):
    with pytest.raises(DiffdetError, match="no split 'test'"):
        read_dataset(lay_out(tmp_path / "set", LAYOUTS["rolabelimg"]), ["test"], strict=True)


def test_spellings_of_a_class_are_one_class(tmp_path):
    files = {f"{n}.xml": DIOR.replace("Ship", name) for n, name in enumerate(["Small Vehicle", "small_vehicle"])}
    samples = read_dataset(lay_out(tmp_path, {"0.png": None, "1.png": None, **files}))
    assert [sample.labels(("ship", "small-vehicle")).tolist() for sample in samples] == [[1], [1]]
    assert len(choose_classes(samples, None)) == 1


def test_the_real_samples(shared, tmp_path):
    formats = shared / "data" / "formats"
    np.testing.assert_allclose(read_dataset(formats / "dior_r")[0].boxes, [[408.5, 454.5, 551, 435, 0]], atol=1e-9)
    (sample,), converted = read_dataset(formats / "rolabelimg"), read_dataset(shared / "data" / "hit_uav" / "train")
    twin = next(own for own in converted if own.image.name == sample.image.name)
    assert iou(sample.boxes, twin.boxes).max(1).min() > 0.97 and sample.names == ("car",) * 3
    assert read_dataset(formats / "yolo_obb" / "dior")[0].names[0] == "chimney"

    hrsc = lay_out(shutil.copytree(formats / "hrsc2016", tmp_path / "hrsc"), {"100000006.bmp": None}, (816, 1172))
    outline = corners(read_dataset(hrsc)[0].boxes)[0]
    assert np.hypot(*((outline + np.roll(outline, 1, 0)) / 2 - [143, 776]).T).min() < 35  # the file's bow
    geomap = lay_out(shutil.copytree(formats / "yolo_obb" / "geomap", tmp_path / "map"), {"images/val/5905.png": None})
    assert read_dataset(geomap / "images" / "val")[0].names[:2] == ("spring t1", "strike")

    (annotations,) = (formats / "coco").glob("*.json")
    names = [image["file_name"] for image in json.loads(annotations.read_text())["images"]]
    samples = read_dataset(annotations, images=lay_out(tmp_path / "rsdd", dict.fromkeys(names), (512, 512)))
    assert (len(samples), sum(len(sample.boxes) for sample in samples)) == (159, 596)
