"""Helpers that several test files share."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from diffdet.benchmarks import accuracy
from diffdet.data.drawing import write_picture
from diffdet.data.simulation import radar_scene
from diffdet.engine.bundle import digest
from diffdet.geometry import corners, iou
from diffdet.geometry.resize import Resize
from diffdet.models.spec import ModelSpec, PoolSpec, StageSpec

TINY = ModelSpec(
    classes=("ship", "buoy"),
    backbone="test_resnet",
    pool=PoolSpec(strides=(4, 8, 16), bins=3, finest=32.0),
    stage=StageSpec(width=32, heads=2, dynamic=8, feedforward=64),
    stages=2,
    conditions=50,
    boxes=40,
    resize=Resize(256, 256, enlarge=False),
)


def tiny_model(**changes):
    import torch
    from diffdet.models.families import build_model

    torch.manual_seed(0)
    return build_model(replace(TINY, **changes)).eval()


def needs(present, what):
    """Skip without something that CI must have."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def random_boxes(rng, *shape, extent=200, sides=(2, 80)):
    parts = rng.uniform(0, extent, (*shape, 2)), rng.uniform(*sides, (*shape, 2)), rng.uniform(-4, 4, (*shape, 1))
    return np.concatenate(parts, -1).astype(np.float32)


def from_xyxy(boxes):
    low, high = boxes[..., :2], boxes[..., 2:4]
    return np.concatenate([(low + high) / 2, high - low, np.zeros_like(low[..., :1])], -1)


def write_dataset(folder, count=4, side=256):
    """Simulated scenes in DOTA's layout."""
    (folder / "labelTxt").mkdir(parents=True)
    for seed in range(count):
        image, ships = radar_scene(side, side, seed)
        write_picture(folder / "images" / f"{seed}.png", image)
        lines = [" ".join(f"{x:.2f}" for x in outline.ravel()) + " ship 0\n" for outline in corners(ships)]
        (folder / "labelTxt" / f"{seed}.txt").write_text("".join(lines))
    return folder


def assert_same(found, wanted, overlap=0.99, score=2e-3):
    assert len(found) == len(wanted) > 0
    overlaps = iou(wanted.boxes, found.boxes) * (wanted.labels[:, None] == found.labels)
    assert overlaps.max(1).min() >= overlap
    np.testing.assert_allclose(found.scores[overlaps.argmax(1)], wanted.scores, atol=score)


def assert_refused(result, *words):
    code, out, err = result
    assert (code, out, len(err.splitlines())) == (2, "", 1), result
    assert all(str(word) in err for word in words), err


def shaken(module):
    """With no parameter left at 0 or 1, and all of them exact in FP16."""
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * parameter.detach().clone().normal_()
    return module.half().float()


def relative_error(got, wanted):
    return float((got.float().cpu() - wanted).norm() / wanted.norm())


def edit_manifest(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def replace_file(record, name, content):
    """Change a file of a bundle or a calibration, and its hash in `record` too, so that only its effects show."""
    (record.parent / name).write_bytes(content)
    fields = json.loads(record.read_text())
    fields["files"][name] = digest(content)
    record.write_text(json.dumps(fields))


def peak_mb(*arguments, first="pass"):
    """The peak memory of a command line, run in a process of its own."""
    code = (
        f"{first}; import re, sys; from diffdet.cli import main; status = main(sys.argv[1:]);"
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]); sys.exit(status)"
    )
    run = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return int(run.stdout.split()[-1]) / 1024


def write_geotiff(path, samples, **profile):
    """Samples (h, w, bands), in UTM zone 33 north with half-metre pixels."""
    rasterio = pytest.importorskip("rasterio")
    (height, width, count), dtype = samples.shape, samples.dtype
    profile = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 4e5, 0, -0.5, 6e6), **profile}
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=dtype, **profile) as file:
        file.write(samples.transpose(2, 0, 1))
    return path


def ap50(detector, samples):
    return accuracy.score(samples, list(accuracy.detect_all(detector, [sample.image for sample in samples])))[
        0
    ].mean.ap50
