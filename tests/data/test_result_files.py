import json

import numpy as np
import pytest
from diffdet.data.drawing import write_picture
from diffdet.data.labels import read_dataset
from diffdet.data.result_files import are_upright, parse_class_map, read_results
from diffdet.errors import DiffdetError
from diffdet.geometry import corners, iou

WIDTH, HEIGHT = 200, 100
TURNED, UPRIGHT = np.array([60, 40, 50, 20, 0.5]), np.array([60, 40, 50, 20, 0])
OUTLINE = corners(TURNED).ravel().round(3).tolist()
PIXELS = " ".join(map(str, OUTLINE))
NORMALISED = " ".join(f"{x:.6f}" for x in (corners(TURNED) / [WIDTH, HEIGHT]).ravel())
CSV = "image,class,score,cx,cy,w,h,angle\nx/2.png,car,0.75,60,40,50,20,0.5\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return folder


def coco(**changes):
    record = {"image_id": 2, "category_id": 7, "bbox": [35, 30, 50, 20], "score": 0.75, **changes}
    return {"r.json": [{key: value for key, value in record.items() if value is not None}]}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """A ship in 1.png and a car in 2.png, in three formats. COCO's ids are the stems the other way round."""
    home = tmp_path_factory.mktemp("datasets")
    for name in ("dota", "yolo", "coco"):
        for stem in (1, 2):
            write_picture(home / name / "images" / f"{stem}.png", np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    write(home / "dota/labelTxt", {"1.txt": f"{PIXELS} ship 0", "2.txt": f"{PIXELS} car 0"})
    write(
        home / "yolo",
        {"labels/1.txt": f"0 {NORMALISED}", "labels/2.txt": f"1 {NORMALISED}", "classes.txt": "ship\ncar"},
    )
    content = {
        "images": [{"id": 2, "file_name": "1.png"}, {"id": 1, "file_name": "2.png"}],
        "categories": [{"id": 3, "name": "ship"}, {"id": 7, "name": "car"}],
        "annotations": [{"image_id": i, "category_id": c, "segmentation": [OUTLINE]} for i, c in [(2, 3), (1, 7)]],
    }
    write(home / "coco", {"instances.json": content})
    return {name: read_dataset(home / name) for name in ("dota", "yolo", "coco")}


@pytest.mark.parametrize(
    ("dataset", "files", "class_map", "box"),
    [
        ("dota", {"Task1_car.txt": f"2 0.75 {PIXELS}\n", "Task1_ship.txt": ""}, [], TURNED),
        ("dota", {"out/task1_Car.TXT": f"\ufeff\r\n2.PNG;0.75;{PIXELS}\r\n"}, [], TURNED),
        ("dota", {"Task1_car.txt": f"2 0.75 {PIXELS}".replace(".", ",")}, [], TURNED),
        ("dota", {"Task2_van.txt": "2 0.75 35 30 85 50", "Task2_x.txt": "1 1 0 0 9 9"}, ["Van=car, x="], UPRIGHT),
        ("coco", coco(image_id=1), [], UPRIGHT),
        ("dota", coco(), ["7=car"], UPRIGHT),
        ("dota", coco(image_id="2", poly=OUTLINE, rbox=TURNED.tolist()), ["7=van,van=car"], TURNED),
        ("dota", coco(segmentation=[OUTLINE], category_name=" Car "), [], TURNED),
        ("dota", coco(segmentation={"size": [1, 1], "counts": "1"}), ["7=car"], UPRIGHT),
        ("dota", coco(bbox=[35, 30, 85, 50], bbox_mode=0), ["7=car"], UPRIGHT),
        ("dota", coco(bbox=TURNED.tolist()), ["7=car"], TURNED),
        ("dota", coco(bbox=[60, 40, 50, 20, -np.degrees(0.5)]), ["7=car"], TURNED),
        ("yolo", {"labels/2.txt": "1 0.3 0.4 0.25 0.2 0.75"}, [], UPRIGHT),
        ("yolo", {"2.txt": f"0 {NORMALISED} 0.75", "classes.txt": "car\nship"}, [], TURNED),
        ("dota", {"2.png.csv": CSV}, [], TURNED),
        ("dota", {"2.png.csv": "Results\n\n" + CSV.replace(",", ";").replace("0.", "0,") + ";;;\n"}, [], TURNED),
    ],
)
def test_every_format_gives_the_same_detection(datasets, tmp_path, dataset, files, class_map, box):
    results = read_results(write(tmp_path, files), datasets[dataset], parse_class_map(class_map))
    assert (len(results[0]), results[1].names, results[1].scores.tolist()) == (0, ["car"], [0.75])
    assert iou(results[1].boxes, box[None]) > 0.999
    assert are_upright(results) == (box is UPRIGHT)


@pytest.mark.parametrize(
    ("dataset", "files", "message"),
    [
        ("dota", {"Task1_car.txt": f"3 0.75 {PIXELS}"}, "image '3', which the dataset lacks"),
        ("dota", {"Task1_car.txt": f"2__1__0___824 0.75 {PIXELS}"}, "merge the patches"),
        ("dota", {"Task1_car.txt": f"\n2 {PIXELS}"}, "line 2 has 9 fields; write it as 'image score"),
        ("dota", {"Task1_car.txt": f"2 75 {PIXELS}"}, "score is 75"),
        ("dota", {"Task1_car.txt": f"2 nan {PIXELS}"}, "line 1: .* not finite"),
        ("dota", {"Task1_car.txt": f"2 0.75 {NORMALISED}"}, "write them in pixels"),
        ("dota", {"Task1_van.txt": f"2 0.75 {PIXELS}"}, "--class-map 'van=car'"),
        ("dota", {"Task1_van.txt": "2 0.75 0 0 9 0 9 9 0 9"}, "none of the classes"),
        ("dota", {"Task1_car.txt": f"a/2 1 {PIXELS}\nb/2 1 {PIXELS}"}, "would both count for"),
        ("dota", {"a/Task1_car.txt": "", "b/Task1_car.txt": ""}, "name one of them"),
        ("dota", {"Task1_car.txt": ""}, "no detections"),
        ("dota", {"2.png.csv": CSV.replace("car", "")}, "line 2: it has no class"),
        ("dota", coco(), "class number 7, but no name for it"),
        ("coco", coco(image_id=9), "image 9, which the dataset lacks"),
        ("coco", coco(score=None), "detection 1 has no score"),
        ("coco", coco(bbox=[1, 2, -3, 4]), "negative"),
        ("coco", coco(angle=0.4), "'angle' affects its shape"),
        ("coco", {"r.json": "[{"}, "not valid JSON"),
        ("coco", {"r.json": [3]}, "detection 1"),
        ("yolo", {"2.txt": f"1 {NORMALISED}"}, "no score"),
        ("yolo", {"2.txt": "1 60 40 50 20 0.75"}, "fractions of the image"),
        ("yolo", {"2.txt": "0.3 0.4 0.25 0.2 0.75 1"}, "class is not a whole number"),
        ("yolo", {"notes.md": ""}, "holds no result files"),
    ],
)
def test_results_that_do_not_fit_are_refused(datasets, tmp_path, dataset, files, message):
    with pytest.raises(DiffdetError, match=message):
        read_results(write(tmp_path, files), datasets[dataset])


def test_classes_numbered_otherwise_than_the_datasets_are_noticed(tmp_path):
    images = range(12)
    for stem in images:
        write_picture(tmp_path / "set/images" / f"{stem}.png", np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    write(
        tmp_path / "set", {"classes.txt": "ship\ncar", **{f"labels/{n}.txt": f"{n % 2} {NORMALISED}" for n in images}}
    )
    swapped = write(tmp_path / "out", {f"{n}.txt": f"{1 - n % 2} {NORMALISED} 0.9" for n in images})
    samples = read_dataset(tmp_path / "set")
    with pytest.raises(DiffdetError, match="number its classes differently"):
        read_results(swapped, samples)
    names = write(tmp_path, {"detector.txt": "car\nship"}) / "detector.txt"
    results = read_results(swapped, samples, parse_class_map([str(names)]))
    assert [detections.names for detections in results] == [list(sample.names) for sample in samples]


@pytest.mark.parametrize("option", ["van", "a=b c=d", "=car", "a=b,a=c"])
def test_a_malformed_class_map_is_refused(option):
    with pytest.raises(DiffdetError, match="--class-map"):
        parse_class_map([option])
