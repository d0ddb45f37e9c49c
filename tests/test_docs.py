"""The manual's commands and Python examples run, and its links lead somewhere."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from diffdet.cli import build_parser
from diffdet.data.labels import read_dataset
from diffdet.data.simulation import radar_scene
from diffdet.data.video import video_writer
from diffdet.geometry.boxes import to_xyxy
from support import write_dataset, write_geotiff

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in [
                h.lower().replace(" ", "-").replace("'", "") for h in re.findall(r"^#+ (.*)", path.read_text(), re.M)
            ]


@pytest.mark.parametrize(
    "code", [code for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)], ids=len
)
def test_examples(code, capsys):
    exec(code, {})
    assert "ship" in capsys.readouterr().out


COMMANDS = sorted({
    shlex.join(shlex.split(line, comments=True))
    for page in PAGES
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)
    for line in re.findall(r"(?:^|-m )(diffdet .*)", block, re.M)
})  # fmt: skip
# These need a device, a cluster or minutes. Here they are only parsed; each has a test of its own elsewhere.
ELSEWHERE = re.compile(r"camera:|://|--scheduler|--workers|--job|diffdet (export|doctor|demo)\b")
SHORTENED = {
    "train": "--iterations 1 --batch 1 --crop 64 --init builtin",
    "bench": "--seconds 0 --size 64 --boxes 20",
    "report": "--seconds 0 --seeds 1 --steps 1,2 --boxes 20 --budget-ms 9999",
    "calibrate": "--tolerance 100",
    "verify": "--backend onnxruntime",
}


def write_other_datasets():
    """The images of dataset/val again: as a split of a YOLO dataset, and with a COCO file."""
    samples = read_dataset(Path("dataset/val"))
    shutil.copytree("dataset/val/images", "val2017")
    shutil.copytree("dataset/val/images", "yolo/images")
    Path("yolo/labels").mkdir()
    Path("dataset/data.yaml").write_text("path: ../yolo\ntest: images\nnames: [ship]\n")
    coco = {"categories": [{"id": 1, "name": "ship"}], "images": [], "annotations": []}
    for number, sample in enumerate(samples):
        (box,) = to_xyxy(sample.boxes)
        centre, size = (box[:2] + box[2:]) / 2, box[2:] - box[:2]
        Path(f"yolo/labels/{sample.image.stem}.txt").write_text("0 {} {} {} {}\n".format(*centre / 128, *size / 128))
        coco["images"].append({"id": number, "file_name": sample.image.name, "width": 128, "height": 128})
        coco["annotations"].append({"id": number, "image_id": number, "category_id": 1, "bbox": [*box[:2], *size]})
    Path("instances_val2017.json").write_text(json.dumps(coco))


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, cli, request, tmp_path, monkeypatch):
    arguments = shlex.split(command)[1:]
    assert build_parser().parse_args(arguments).run
    if ELSEWHERE.search(command):
        return
    if arguments[0] == "build":
        pytest.importorskip("tensorrt_rtx")
    monkeypatch.chdir(tmp_path)
    request.getfixturevalue("calibrated_copy")  # as bundle/
    for folder in ("dataset/train", "dataset/val"):
        write_dataset(tmp_path / folder, 8 if "train" in folder else 2, 128)
    shutil.copytree("dataset/train/images", "images")
    shutil.copytree("dataset/val/images", "demo")
    Path("demo/0.png").rename("demo/scene.png")
    if re.search(r"data\.yaml|val2017", command):
        write_other_datasets()
    if arguments[0] != "train":
        Path("run").mkdir()
        shutil.copy("bundle/model.safetensors", "run")
    write_geotiff(tmp_path / "scene.tif", radar_scene(128, 256)[0][..., [0] * 4].astype("uint16") * 8)
    with video_writer(tmp_path / "flight.mp4", 10) as add:
        add(radar_scene(128, 128)[0])
    code, _, err = cli(*arguments, *SHORTENED.get(arguments[0], "").split())
    assert code == 0, err
