"""Each trainable family learns a handful of real images by heart."""

from dataclasses import replace

import pytest
import torch
from diffdet import Detector
from diffdet.benchmarks.accuracy import evaluate
from diffdet.data.labels import read_dataset
from diffdet.export.bundling import export_model
from diffdet.geometry.resize import Resize
from diffdet.models.checkpoint import read_model
from diffdet.training.batches import hulls
from diffdet.training.loop import train
from diffdet.training.presets import PRESETS


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["small", "diffusiondet-o", "coco"])
def test_overfit(shared, tmp_path, preset):
    samples = [
        s for s in read_dataset(shared / "data/ssdd/train") if 0 < len(s.boxes) < 3 and s.boxes[:, 3].min() > 35
    ][:4]
    (spec, recipe), small = PRESETS[preset], PRESETS["small"][0]
    spec = replace(small, family=spec.family, classes=("ship",), resize=Resize(128, 128), stages=3, boxes=50, nms=0.3)
    quick = {"iterations": 700, "batch": 4, "rate": 1e-3, "warmup": 50, "drops": (), "freeze": False}
    recipe = replace(recipe, **quick, boxes=50, crop=None, scales=False)
    model = read_model(train(samples, spec, recipe, tmp_path / "run", device=torch.device("cpu")))
    if preset == "coco":
        samples = [replace(s, boxes=hulls(s.boxes, 10_000)) for s in samples]
    detector = Detector(export_model(model, tmp_path / "bundle", with_graphs=False).path, "torch", "fp32")
    assert evaluate(detector, samples).ap50 >= 90
