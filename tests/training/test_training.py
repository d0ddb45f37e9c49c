import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from diffdet import DiffdetError
from diffdet.data.labels import read_dataset
from diffdet.geometry import corners
from diffdet.models.checkpoint import Checkpoint
from diffdet.models.rediffdet import ReDiffDet
from diffdet.training import loop
from diffdet.training.augment import IGNORED, PADDING, Batch, Batches
from diffdet.training.losses import detection_loss, l1, match
from diffdet.training.objective import objective
from diffdet.training.presets import PRESETS, Recipe
from diffdet.training.start import freeze, initial_model
from support import TINY, assert_refused, tiny_model, write_dataset

QUICK = Recipe(iterations=6, batch=2, rate=2e-3, warmup=2, cosine=True, freeze=False, boxes=20, crop=96)


@pytest.fixture
def samples(tmp_path):
    return read_dataset(write_dataset(tmp_path / "data", side=128))


def run(samples, out, recipe=QUICK, **options):
    return Checkpoint.read(
        loop.train(samples, TINY, recipe, out, device=torch.device("cpu"), init=tiny_model(), **options)
    )


def test_matching():
    objects = torch.tensor([[[10.0, 10, 8, 8, 0], [14, 10, 8, 8, 0], [50, 50, 8, 8, 0], [90, 90, 8, 8, 0]]])
    centres = [(10, 10), (9, 10), (7, 10), (13, 10), (50, 50), (90, 90)]
    boxes = torch.tensor([[[x, y, 8.0, 8, 0] for x, y in centres]])
    owner, ignored = match(torch.zeros(1, 6, 1), boxes, objects, torch.tensor([[0, 0, IGNORED, PADDING]]), top_k=2)
    assert owner.tolist() == [[0, 0, -1, 1, -1, -1]]
    assert ignored.tolist() == [[False, False, False, False, True, False]]


def test_the_papers_weights():
    box, target = torch.tensor([[[12.0, 10, 8, 8, 0]]]), torch.tensor([[[10.0, 10, 8, 8, 0]]])
    losses = detection_loss(torch.zeros(1, 1, 1), box, target, torch.tensor([[0]]), Recipe())
    assert losses.tolist() == pytest.approx([2 * 0.25 * 0.25 * math.log(2), 2 * 2 / 8, 5 * (1 - 0.6)])


def test_l1_is_the_same_for_every_way_of_writing_a_box():
    ways = torch.tensor([[5, 5, 8, 2, 0.3], [5, 5, 8, 2, 0.3 + math.pi], [5, 5, 2, 8, 0.3 - math.pi / 2]])
    assert l1(ways, ways[:1].expand(3, 5)).max() < 1e-5


def test_the_papers_schedule():
    recipe = PRESETS["paper"][1]
    length = recipe.length(images=4000)
    rates = [recipe.rate_at(i, length) for i in (0, 500, 15_999, 16_000, 22_000)]
    assert length == 24_000 and rates == pytest.approx([4e-5 / 3, 4e-5, 4e-5, 4e-6, 4e-7])


@pytest.mark.parametrize("crop", [None, 128])
def test_boxes_follow_the_pixels(samples, crop):
    batches, checked = Batches(samples, replace(TINY, size=160, enlarge=True), replace(QUICK, crop=crop)), 0
    for number in range(30):
        image, boxes, labels = batches.view(number)
        for outline in corners(boxes[labels == 0].numpy()):
            inside = cv2.fillConvexPoly(np.zeros(image.shape[:2], np.uint8), outline.round().astype(np.int32), 1)
            assert image.numpy()[inside > 0].mean() > 70  # the sea is about 18
            checked += 1
    assert checked > 15


def test_the_papers_preset_takes_a_step_even_without_objects():
    spec, recipe = PRESETS["paper"]
    model = ReDiffDet(replace(spec, classes=("ship",))).train()
    freeze(model)
    batch = Batch(torch.zeros(1, 64, 64, 3, dtype=torch.uint8), torch.ones(1, 1, 5), torch.tensor([[PADDING]]))
    objective(model, batch, replace(recipe, boxes=10)).sum().backward()
    body = model.pyramid.body
    assert body.layer1[0].conv1.weight.grad is None and not body.bn1.training
    assert body.layer2[0].conv1.weight.grad.isfinite().all()


def test_the_loss_falls(samples, tmp_path):
    batch = Batches(samples, TINY, replace(QUICK, batch=8))[0]
    before = objective(tiny_model().train(), batch, QUICK)
    after = objective(run(samples, tmp_path / "run", replace(QUICK, iterations=150)).model.train(), batch, QUICK)
    assert after[1:].sum() < 0.75 * before[1:].sum()


def test_an_interrupted_run_resumes_to_the_same_weights(samples, tmp_path, monkeypatch):
    whole, calls = run(samples, tmp_path / "whole"), iter(range(3))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return objective(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "objective", interrupted)
        run(samples, tmp_path / "parts", save_seconds=0)
    assert Checkpoint.read(tmp_path / "parts" / "checkpoint.safetensors").progress["iteration"] == 3
    with pytest.raises(DiffdetError, match="--resume"):
        run(samples, tmp_path / "parts")
    with pytest.raises(DiffdetError, match="other batch"):
        run(samples, tmp_path / "parts", replace(QUICK, batch=3), resume=True)
    torch.testing.assert_close(
        run(samples, tmp_path / "parts", resume=True).model.state_dict(), whole.model.state_dict()
    )


def test_fine_tuning_keeps_the_classes_that_it_shares():
    old = tiny_model()
    new = initial_model(replace(TINY, classes=("car", "bus", "ship")), old)
    for layer in ("encoder.classify", "stages.1.classify.3"):
        assert torch.equal(new.get_submodule(layer).weight[2], old.get_submodule(layer).weight[0])


def test_train_command(cli, samples, tmp_path):
    command = ["train", tmp_path / "data", "--out", tmp_path / "run", "--init", "builtin"]
    assert_refused(cli(*command, "--classes", "ship,whale"), "whale")
    assert_refused(cli(*command, "--preset", "huge"), "huge")
    assert not (tmp_path / "run").exists()
    code, out, err = cli(*command, "--iterations", 2, "--batch", 2, "--crop", 64)
    assert code == 0 and "diffdet export" in out and "2/2" in err
    assert Checkpoint.read(tmp_path / "run").model.spec.classes == ("ship",)
