"""Every format gives the same objects, in each layout that its users keep."""

import json
import math
import shutil

import numpy as np
import pytest
from diffdet import DiffdetError
from diffdet.data.drawing import write_picture
from diffdet.data.labels import choose_classes, read_dataset
from diffdet.geometry import corners, iou

BOX = np.array([60, 40, 50, 20, 0.5])
OUTLINE = corners(BOX)
YOLO = "1 " + " ".join(map(str, (OUTLINE / [200, 100]).ravel())) + "\n"


def tags(names, values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in zip(names.split(), values, strict=True))


def voc(box):
    return f"<annotation><object><name>Ship</name><difficult>0</difficult>{box}</object></annotation>"


def coco(name="a.png", **annotation):
    annotations = [{"image_id": 7, "category_id": 3, **annotation}]
    images, categories = [{"id": 7, "file_name": name}], [{"id": 3, "name": "Ship"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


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
        "valid/labels/a.txt": "\ufeffclass,x1,y1\r\n" + YOLO.replace(" ", ","),
        "data.yaml": "val: ../valid/images\nnames: [buoy, ship]",
    },
    "classes.txt": {"a.png": None, "a.txt": YOLO.replace(" ", "\t"), "classes.txt": "buoy\r\nship\r\n\r\n"},
    "detectron2": {"a.png": None, "labels.json": "\ufeff" + coco(**ROTATED)},
    "coco": {
        "val2017/a.png": None,
        "annotations/instances_val2017.json": coco(bbox=[0, 0, 9, 9], segmentation=[OUTLINE.ravel().tolist()]),
        "annotations/instances_train2017.json": coco("b.png", **ROTATED),
    },
    "splits": {"val/a.png": None, "val/a.xml": DIOR, "train/b.png": None},
}


def lay_out(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            write_picture(folder / name, np.zeros((100, 200, 3), np.uint8))
        else:
            (folder / name).write_bytes(content.encode())
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_object(tmp_path, layout):
    (sample,) = read_dataset(lay_out(tmp_path / "set", LAYOUTS[layout]))
    np.testing.assert_allclose(sample.boxes, [BOX])
    assert (sample.image.stem.lower(), sample.names, sample.difficult.tolist()) == ("a", ("ship",), [False])


@pytest.mark.parametrize("inside", ["data.yaml", "images/val"])
def test_a_yolo_dataset_by_its_file_or_its_split(tmp_path, inside):
    np.testing.assert_allclose(read_dataset(lay_out(tmp_path / "set", LAYOUTS["yolo"]) / inside)[0].boxes, [BOX])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.xml": ROLABELIMG[:-9]}, r"a\.xml is not well-formed"),
        ({"a.xml": ROLABELIMG.replace("0.5<", "45<")}, "object 1: its angle, 45, is not in radians"),
        ({"a.xml": ROLABELIMG.replace("<cy>40.0</cy>", "")}, "object 1: it has no <cy>"),
        ({"a.xml": "<annotations/>"}, "is a <annotations>"),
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

    hrsc = lay_out(shutil.copytree(formats / "hrsc2016", tmp_path / "hrsc"), {"100000006.bmp": None})
    outline = corners(read_dataset(hrsc)[0].boxes)[0]
    assert np.hypot(*((outline + np.roll(outline, 1, 0)) / 2 - [143, 776]).T).min() < 35  # the file's bow
    geomap = lay_out(shutil.copytree(formats / "yolo_obb" / "geomap", tmp_path / "map"), {"images/val/5905.png": None})
    assert read_dataset(geomap / "images" / "val")[0].names[:2] == ("spring t1", "strike")

    (annotations,) = (formats / "coco").glob("*.json")
    names = [image["file_name"] for image in json.loads(annotations.read_text())["images"]]
    samples = read_dataset(annotations, images=lay_out(tmp_path / "rsdd", dict.fromkeys(names)))
    assert (len(samples), sum(len(sample.boxes) for sample in samples)) == (159, 596)
