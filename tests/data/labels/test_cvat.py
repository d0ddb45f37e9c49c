"""CVAT's XML file for a whole task."""

import pytest
from diffdet import DiffdetError
from label_files import (
    DEGREES,
    HALVES,
    MASK,
    assert_damage_is_handled,
    assert_gives_the_upright_box,
    assert_layout_gives_the_ship,
    assert_mask_gives_the_ship,
    assert_polygon_gives_the_ship,
    cvat,
    pairs,
    read_one,
    run_lengths,
)

CVAT_BOX = f'<box label="Ship" xtl="35" ytl="30" xbr="85" ybr="50" rotation="{DEGREES}"/>'
LAYOUTS = {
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
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_object(tmp_path, layout):
    assert_layout_gives_the_ship(tmp_path, LAYOUTS[layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_file_never_gives_a_traceback_or_a_broken_box(tmp_path, layout):
    assert_damage_is_handled(tmp_path, LAYOUTS[layout])


def test_a_polygon_gives_the_smallest_rectangle_round_its_parts(tmp_path):
    files = {"a.xml": cvat("".join(f'<polygon label="ship" points="{pairs(half)}" group_id="1"/>' for half in HALVES))}
    assert_polygon_gives_the_ship(tmp_path, files)


def test_a_box_without_an_angle_is_upright(tmp_path):
    files = {"a.xml": cvat(CVAT_BOX.replace(f' rotation="{DEGREES}"', ""))}
    assert_gives_the_upright_box(tmp_path, files)


def test_a_mask_gives_the_smallest_rectangle_round_it(tmp_path):
    rle = ", ".join(map(str, run_lengths(MASK[10:70, 20:100].ravel())))
    shape = f'<mask label="ship" rle="{rle}" left="20" top="10" width="80" height="60"/>'
    assert_mask_gives_the_ship(tmp_path, {"a.xml": cvat(shape)})


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.xml": "<annotations/>"}, "lists no images"),
        ({"a.xml": cvat(CVAT_BOX).replace('"100"', '"50"')}, "declares an image of 200 x 50"),
        ({"a.xml": cvat('<polyline label="ship" points="1,2;3,4"/>')}, "line 1: it is a <polyline>"),
        ({"a.xml": "<annotations><track/></annotations>"}, "CVAT for images"),
    ],
)
def test_a_fault_is_named(tmp_path, files, cause):
    with pytest.raises(DiffdetError, match=cause):
        read_one(tmp_path, files)
