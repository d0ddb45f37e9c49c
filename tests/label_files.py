"""One ship as each label format writes it, and the checks that the tests of all formats share."""

import json
import math
import random
import re
from contextlib import suppress

import cv2
import numpy as np
from diffdet import DiffdetError
from diffdet.data.labels import read_dataset
from diffdet.geometry import corners, iou

BOX = np.array([60, 40, 50, 20, 0.5])
OUTLINE = corners(BOX)
XYXY = [*OUTLINE.min(0), *OUTLINE.max(0)]
BBOX = [*OUTLINE.min(0), *np.ptp(OUTLINE, axis=0)]
POLYGON = np.vstack([OUTLINE, (OUTLINE + np.roll(OUTLINE, -1, 0)) / 2])[[0, 4, 1, 5, 2, 6, 3, 7]]
HALVES = POLYGON[[0, 1, 5, 6]], POLYGON[[1, 2, 4, 5]]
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
    shapes = [{"label": "Ship", **shape, "points": np.asarray(shape["points"]).tolist()} for shape in shapes]
    return json.dumps({"shapes": shapes, "imageWidth": 200, "imageHeight": 100, **fields})


def cvat(shapes, name="a.png"):
    return f'<annotations><image id="0" name="{name}" width="200" height="100">{shapes}</image></annotations>'


def bndbox(*edges):
    return f"<bndbox>{tags('xmin ymin xmax ymax', edges)}</bndbox>"


def pairs(points, separator=";"):
    return separator.join(f"{x},{y}" for x, y in points)


UNTURNED = bndbox(35, 30, 85, 50)
ROLABELIMG = voc(f"<robndbox>{tags('cx cy w h angle', BOX)}</robndbox>")
_DIOR = " ".join(f"{a}_{c}" for c in ("left_top", "right_top", "right_bottom", "left_bottom") for a in "xy")
DIOR = voc(f"<robndbox>{tags(_DIOR, OUTLINE.ravel())}</robndbox><angle>29</angle>")


def lay_out(folder, files, shape=(100, 200)):
    """Write `files` below `folder`. A content of None stands for a black image."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            cv2.imwrite(str(folder / name), np.zeros(shape, np.uint8))
        else:
            (folder / name).write_bytes(content.encode())
    return folder


MASK = cv2.fillPoly(np.zeros((100, 200), np.uint8), [np.round(OUTLINE - 0.5).astype(np.int32)], 1)


def run_lengths(pixels):
    return np.diff([0, *np.flatnonzero(np.diff(pixels, prepend=0)), len(pixels)]).tolist()


def read_one(folder, files):
    """Return the sample that these label files give the image a.png."""
    (sample,) = read_dataset(lay_out(folder / "set", {"a.png": None, **files}))
    return sample


def assert_layout_gives_the_ship(folder, files):
    (sample,) = read_dataset(lay_out(folder / "set", files))
    np.testing.assert_allclose(sample.boxes, [BOX])
    assert (sample.image.stem.lower(), sample.names, sample.difficult.tolist()) == ("a", ("ship",), [False])
    assert sample.upright.tolist() == [False]


def assert_polygon_gives_the_ship(folder, files):
    sample = read_one(folder, files)
    np.testing.assert_allclose(sample.boxes, [BOX], atol=1e-4)
    assert sample.upright.tolist() == [False]


def assert_mask_gives_the_ship(folder, files):
    sample = read_one(folder, files)
    assert iou(sample.boxes, [BOX]).item() > 0.8
    np.testing.assert_allclose(sample.boxes[0, [0, 1, 4]], BOX[[0, 1, 4]], rtol=0.05)


def assert_gives_the_upright_box(folder, files):
    sample = read_one(folder, files)
    np.testing.assert_allclose(sample.boxes, [[60, 40, 50, 20, 0]], atol=1e-9)
    assert sample.upright.tolist() == [True]


def assert_damage_is_handled(folder, files):
    """Replace random tokens in the files. Each result must be a DiffdetError or valid boxes."""
    folder, rng = lay_out(folder / "set", files), random.Random(0)
    texts = {name: content for name, content in files.items() if content}
    for _ in range(25):
        name = rng.choice(list(texts))
        tokens = re.findall(r"[\w.]+|.", texts[name], re.DOTALL)
        tokens[rng.randrange(len(tokens))] = rng.choice(["", "null", "NaN", "1e999", "[]", "{}", "-1", "x", "\0", "/"])
        lay_out(folder, {**texts, name: "".join(tokens)})
        with suppress(DiffdetError):
            for sample in read_dataset(folder):
                assert np.isfinite(sample.boxes).all() and (sample.boxes[:, 2:4] >= 0).all()
