"""Label files as real tools write them, from shared/field."""

import json

import numpy as np
import pytest
from diffdet import DiffdetError
from diffdet.data.labels import read_dataset
from diffdet.data.labels.names import read_class_names
from support import assert_refused

SHIPS = [[90, 80, 64, 14, 0.6], [220, 160, 56, 12, -0.9]]


def assert_two_ships(sample, others=()):
    np.testing.assert_allclose(sample.boxes[:2], SHIPS, atol=0.02)
    assert sample.names == ("ship", "ship", *others)
    assert not sample.upright.any() and not sample.difficult.any()


@pytest.mark.parametrize(
    "case",
    [
        "coco-one-odd-outline",
        "cvat-coco-rotation",
        "cvat-voc-attributes",
        "cvat-xml",
        "cvat-xml/annotations.xml",
        "fair1m-points",
        "hrsc-layout",
        "labelme-json",
        "roboflow-dota-yaml",
        "roboflow-dota-yaml/data.yaml",
        "xml-gbk",
        "yolo-image-list",
        "yolo-polygons",
    ],
)
def test_two_ships(shared, case):
    (sample,) = read_dataset(shared / "field" / case)
    assert_two_ships(sample)


def test_a_class_with_a_space(shared):
    assert_two_ships(read_dataset(shared / "field" / "dota-spaced-class")[0], ["small vehicle"])


def test_a_label_file_whose_name_starts_like_a_licence(shared):
    first, second = read_dataset(shared / "field" / "license-stem")
    assert_two_ships(first)
    assert_two_ships(second)


def test_a_declared_size_that_is_not_the_images(shared, cli):
    assert_refused(cli("eval", shared / "field" / "coco-size-mismatch"), "320 x 240", "240 x 320")


def test_lvis_scores_a_class_only_where_it_was_looked_for(shared, cli, tmp_path):
    case = shared / "field" / "lvis-unchecked-image"
    assert cli("eval", case / "labels.json", "--json", tmp_path / "figures.json")[0] == 0
    assert json.loads((tmp_path / "figures.json").read_text())["ap50"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("image", "field", "exhaustive"),
    [(1, "neg_category_ids", [True, True]), (0, "not_exhaustive_category_ids", [False, False])],
)
def test_lvis_lists_of_absent_and_partly_labelled_classes(shared, tmp_path, image, field, exhaustive):
    case = shared / "field" / "lvis-unchecked-image"
    content = json.loads((case / "labels.json").read_text())
    content["images"][image][field] = [1]
    (tmp_path / "labels.json").write_text(json.dumps(content))
    samples = read_dataset(tmp_path / "labels.json", images=case)
    assert [sample.exhaustive(["Ship"]).item() for sample in samples] == exhaustive


def test_roboflows_root_category_keeps_its_slot(shared, tmp_path):
    path = shared / "field" / "roboflow-repeated-class" / "labels.json"
    content = json.loads(path.read_text())
    names = read_class_names(path)
    assert names[:3] == ("ship-root", "ship", "c2") and len(names) == len(content["categories"])
    content["categories"][2]["name"] = "c3"
    (tmp_path / "labels.json").write_text(json.dumps(content))
    with pytest.raises(DiffdetError, match="repeats the name 'c3'"):
        read_class_names(tmp_path / "labels.json")
