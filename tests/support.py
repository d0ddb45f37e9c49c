"""Helpers that several test files share."""

import os
from dataclasses import replace

import numpy as np
import pytest
from diffdet.data.drawing import write_picture
from diffdet.data.simulation import radar_scene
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
