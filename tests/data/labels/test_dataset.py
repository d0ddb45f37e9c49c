"""What holds for datasets of every format: splits, class names, and samples of the public datasets."""

import json
import re
import shutil

import numpy as np
import pytest
from diffdet import DiffdetError
from diffdet.data.labels import choose_classes, read_dataset
from diffdet.geometry import corners, iou
from label_files import (
    DIOR,
    DOTA,
    ROLABELIMG,
    UNTURNED,
    lay_out,
    read_one,
    voc,
)


@pytest.mark.parametrize("files", [["images/train/a.png", "labelTxt/train/a.txt"], ["train/a.png", "train/a.txt"]])
def test_the_training_split_is_never_taken_for_validation(tmp_path, files):
    with pytest.raises(DiffdetError, match="no split 'val'"):
        read_dataset(lay_out(tmp_path / "set", dict(zip(files, [None, DOTA], strict=True))))


def test_a_split_that_does_not_exist_is_not_replaced(tmp_path):
    with pytest.raises(DiffdetError, match="no split 'test'"):
        read_dataset(lay_out(tmp_path / "set", {"a.png": None, "a.xml": ROLABELIMG}), ["test"], strict=True)


def test_spellings_of_a_class_are_one_class(tmp_path):
    files = {f"{n}.xml": DIOR.replace("Ship", name) for n, name in enumerate(["Small Vehicle", "small_vehicle"])}
    samples = read_dataset(lay_out(tmp_path, {"0.png": None, "1.png": None, **files}))
    assert [sample.labels(("ship", "small-vehicle")).tolist() for sample in samples] == [[1], [1]]
    assert len(choose_classes(samples, None)) == 1


def test_the_real_samples(shared, tmp_path):
    formats = shared / "data" / "formats"
    np.testing.assert_allclose(read_dataset(formats / "dior_r")[0].boxes, [[408.5, 454.5, 551, 435, 0]], atol=1e-9)
    (sample,), converted = read_dataset(formats / "rolabelimg"), read_dataset(shared / "data" / "hit_uav" / "train")
    same_image = next(other for other in converted if other.image.name == sample.image.name)
    assert iou(sample.boxes, same_image.boxes).max(1).min() > 0.97 and sample.names == ("car",) * 3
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


@pytest.mark.parametrize(
    "files", [{"a.json": '[{"image_id": 1, "score": 0.5}]'}, {"a.xml": voc(UNTURNED + "<angle>29</angle>")}]
)
def test_a_valid_file_of_another_format_is_not_called_faulty(tmp_path, files):
    with pytest.raises(DiffdetError, match=r"the right file|convert the file") as refusal:
        read_one(tmp_path, files)
    assert not re.search("repair|correct it", str(refusal.value))


def test_several_possible_annotation_files_are_named(tmp_path):
    with pytest.raises(DiffdetError, match=r"could be its labels \(detections\.json, report\.json\)"):
        read_one(tmp_path, {"detections.json": "[]", "report.json": "{}"})
