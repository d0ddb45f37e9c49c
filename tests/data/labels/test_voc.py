"""PASCAL VOC's XML files and their variants."""

import pytest
from diffdet import DiffdetError
from diffdet.data.labels import read_dataset
from label_files import (
    BOX,
    DEGREES,
    DIOR,
    OUTLINE,
    POLYGON,
    ROLABELIMG,
    UNTURNED,
    assert_damage_is_handled,
    assert_gives_the_upright_box,
    assert_layout_gives_the_ship,
    assert_polygon_gives_the_ship,
    bndbox,
    lay_out,
    pairs,
    read_one,
    tags,
    voc,
)

FAIR1M = (
    "<annotation><size><width>200</width><height>100</height></size><objects><object><coordinate>pixel</coordinate>"
    "<type>rectangle</type><possibleresult><name>Ship</name></possibleresult>"
    f"<points><point>{pairs(OUTLINE[[0, 1, 2, 3, 0]], '</point><point>')}</point></points>"
    "</object></objects></annotation>"
)
SSDD = voc(f"<rotated_bndbox>{tags('x1 y1 x2 y2 x3 y3 x4 y4', OUTLINE.ravel())}</rotated_bndbox>")
_MBOX = tags("mbox_cx mbox_cy mbox_w mbox_h mbox_ang", BOX)
HRSC = f"<HRSC_Image><HRSC_Objects><HRSC_Object>{_MBOX}</HRSC_Object></HRSC_Objects></HRSC_Image>"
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
    "splits": {"val/a.png": None, "val/a.xml": DIOR, "train/b.png": None},
    "cvat's voc": {
        "JPEGImages/day 1/a.png": None,
        "Annotations/day 1/a.xml": voc(
            f"{UNTURNED}<attributes><attribute>{tags('name value', ['colour', 'red'])}</attribute>"
            f"<attribute>{tags('name value', ['rotation', DEGREES])}</attribute></attributes>"
        ),
        "ImageSets/Main/default.txt": "day 1/a",
        "labelmap.txt": "Ship:::",
    },
    "fair1m": {"validation/images/a.tif": None, "validation/labelXml/a.xml": FAIR1M, "train/b.png": None},
    "hrsc as it unpacks": {
        "HRSC2016/FullDataSet/AllImages/a.bmp": None,
        "HRSC2016/FullDataSet/AllImages/b.bmp": None,
        "HRSC2016/FullDataSet/Annotations/a.xml": HRSC,
        "HRSC2016/FullDataSet/sysdata.xml": "<HRSC_DataSet/>",
        "HRSC2016/ImageSets/val.txt": "a",
        "HRSC2016/Test/AllImages/c.bmp": None,
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_object(tmp_path, layout):
    assert_layout_gives_the_ship(tmp_path, LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_file_never_gives_a_traceback_or_a_broken_box(tmp_path, layout):
    assert_damage_is_handled(tmp_path, LAYOUTS[layout])


def test_a_polygon_gives_the_smallest_rectangle_round_its_parts(tmp_path):
    files = {"a.xml": voc(f"<polygon>{tags(' '.join(f'x{n} y{n}' for n in range(1, 9)), POLYGON.ravel())}</polygon>")}
    assert_polygon_gives_the_ship(tmp_path, files)


def test_a_box_without_an_angle_is_upright(tmp_path):
    files = {"a.xml": voc(f"{UNTURNED}<part><name>bow</name>{bndbox(1, 2, 3, 4)}</part><angle>0</angle>")}
    assert_gives_the_upright_box(tmp_path, files)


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


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.xml": ROLABELIMG[:-9]}, r"a\.xml is not well-formed"),
        ({"a.xml": ROLABELIMG.replace("0.5<", "45<")}, "object 1: its angle, 45, is not in radians"),
        ({"a.xml": ROLABELIMG.replace("<cy>40.0</cy>", "")}, "object 1: it has no <cy>"),
        ({"a.xml": "<doc/>"}, "is a <doc>"),
        ({"a.xml": FAIR1M.replace(">200<", ">300<")}, "declares an image of 300 x 100, but it is 200 x 100"),
        ({"a.xml": FAIR1M.replace("pixel", "geodegree")}, "in geodegree"),
        ({"a.xml": FAIR1M.replace("</name>", "</name><name>buoy</name>")}, "several <name>"),
        ({"a.xml": voc(UNTURNED + "<angle>29</angle>")}, "'angle' affects its shape"),
        ({"a.xml": voc(UNTURNED + "<rotated_bndbox><t>1</t></rotated_bndbox>")}, "'rotated_bndbox' affects"),
        ({"a.xml": voc(UNTURNED + bndbox(1, 2, 3, 4))}, "several <xmin>"),
        ({"a.xml": voc(bndbox(85, 30, 35, 50))}, "size is negative"),
        ({"a.xml": voc(bndbox(300, 30, 350, 50))}, "wholly outside a.png"),
        ({"a.xml": DIOR.replace("<robndbox>", bndbox(100, 9, 150, 50) + "<robndbox>")}, "upright box contradicts"),
        ({"a.xml": f"<annotation><item>{UNTURNED}</item></annotation>"}, "in no <object>"),
    ],
)
def test_a_fault_is_named(tmp_path, files, cause):
    with pytest.raises(DiffdetError, match=cause):
        read_one(tmp_path, files)
