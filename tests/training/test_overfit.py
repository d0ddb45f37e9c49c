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
    quick = {"iterations": iterations, "batch": 4, "rate": 1e-3, "warmup": 50, "drops": (), "freeze": False}
    recipe = replace(recipe, **quick, boxes=50, crop=None, scales=False)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = read_model(train(samples, with_backbone(spec, backbone), recipe, folder / "run", device=device))
    return Detector(export_model(model, folder / "bundle", with_graphs=False).path, "torch", "fp32")


@pytest.mark.parametrize("preset", ["diffusiondet-o", "coco"])
def test_diffusiondet(samples, tmp_path, preset):
    detector = overfit(samples, tmp_path, preset, "resnet18.a1_in1k", 600)
    assert ap50(detector, upright(samples) if preset == "coco" else samples) >= 90


@pytest.mark.parametrize("backbone", ["reresnet50", "resnet50.a1_in1k"])
def test_rediffdet_and_how_its_detections_follow_a_quarter_turn(samples, tmp_path, backbone):
    detector = overfit(samples, tmp_path, "small", backbone, 400)
    assert ap50(detector, samples) >= 90
    overlaps = []
    for image in (read_image(sample.image) for sample in samples):
        quarter = np.array([[0, -1, len(image)], [1, 0, 0]])
        expected = transform(detector(image).boxes, quarter)
        overlaps += iou(expected, detector(np.rot90(image, -1)).boxes).max(1, initial=0).tolist()
    print(f"\n{backbone}: {len(overlaps)} detections, mean IoU {np.mean(overlaps):.2f} with those after a quarter turn")
