"""Each trainable family learns a handful of real images by heart."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from diffdet import Detector
from diffdet.benchmarks.accuracy import upright
from diffdet.data.images import read_image
from diffdet.data.labels import read_dataset
from diffdet.export.bundling import export_model
from diffdet.geometry import iou
from diffdet.geometry.boxes import transform
from diffdet.geometry.resize import Resize
from diffdet.models.checkpoint import read_model
from diffdet.training.loop import train
from diffdet.training.presets import PRESETS, with_backbone
from support import ap50

pytestmark = pytest.mark.slow


@pytest.fixture
def samples(shared):
    return [s for s in read_dataset(shared / "data/ssdd/train") if 0 < len(s.boxes) < 3 and s.boxes[:, 3].min() > 35][
        :4
    ]


def overfit(samples, folder, preset, backbone, iterations):
    """A small model of the preset's family, trained on whole images with flips alone."""
    spec, recipe = PRESETS[preset]
    spec = replace(
        PRESETS["small"][0], family=spec.family, classes=("ship",), resize=Resize(128, 128), stages=3, boxes=50
    )
    quick = {"iterations": iterations, "batch": 4, "learning_rate": 1e-3, "warmup": 50, "drops": (), "freeze": False}
    recipe = replace(recipe, **quick, boxes=50, crop=None, scales=False)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = read_model(train(samples, with_backbone(spec, backbone), recipe, folder / "run", device=device))
    return Detector(export_model(model, folder / "bundle", with_graphs=False).path, "torch", "fp32")


@pytest.mark.parametrize("preset", ["diffusiondet-o", "coco"])
def test_diffusiondet(samples, tmp_path, preset):
    detector = overfit(samples, tmp_path, preset, "resnet18.a1_in1k", 600)
    assert ap50(detector, upright(samples) if preset == "coco" else samples) >= 90


def quarter_turn_iou(detector, samples):
    """The mean IoU between turned detections and the detections in the turned image."""
    overlaps = []
    for image in (read_image(sample.image) for sample in samples):
        quarter = np.array([[0, -1, len(image)], [1, 0, 0]])
        expected = transform(detector(image).boxes, quarter)
        overlaps += iou(expected, detector(np.rot90(image, -1)).boxes).max(1, initial=0).tolist()
    return np.mean(overlaps)


def test_rediffdet_follows_a_quarter_turn_better_on_an_equivariant_backbone(samples, tmp_path):
    followed = {}
    for backbone in ("reresnet50", "resnet50.a1_in1k"):
        detector = overfit(samples, tmp_path / backbone, "small", backbone, 400)
        assert ap50(detector, samples) >= 90
        followed[backbone] = quarter_turn_iou(detector, samples)
    print(f"\nmean IoU after a quarter turn: {followed}")
    assert followed["reresnet50"] > max(0.65, followed["resnet50.a1_in1k"])
