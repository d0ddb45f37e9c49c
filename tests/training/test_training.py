import math
import os
import socket
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from diffdet import DiffdetError
from diffdet.data.images import read_image
from diffdet.data.labels import read_dataset
from diffdet.data.levels import ReadOptions
from diffdet.geometry import corners
from diffdet.geometry.resize import Resize
from diffdet.models.checkpoint import Checkpoint
from diffdet.models.families import build_model
from diffdet.training import diffusiondet, loop
from diffdet.training.batches import IGNORED, PADDING, Batch, Batches
from diffdet.training.loop import Objective
from diffdet.training.optimizer import orthogonalise
from diffdet.training.presets import PRESETS, Recipe
from diffdet.training.rediffdet import detection_loss, l1, match
from diffdet.training.start import freeze, initial_model
from diffdet.training.tiles import cut_scenes
from support import TINY, assert_refused, random_boxes, tiny_model, write_dataset

QUICK = Recipe(
    iterations=6, batch=2, learning_rate=2e-3, warmup=2, drops=(), freeze=False, boxes=20, crop=96, muon=True
)


@pytest.fixture
def samples(tmp_path):
    return read_dataset(write_dataset(tmp_path / "data", side=128))


def objective(model, batch, recipe):
    return Objective(model, recipe)(batch)


def run(samples, out, recipe=QUICK, resume=False, **options):
    options["resumed"] = Checkpoint.read(out / loop.CHECKPOINT_FILE) if resume else None
    return Checkpoint.read(
        loop.train(samples, TINY, recipe, out, device=torch.device("cpu"), init=tiny_model(), **options)
    )


def batch_of(objects, labels, side=64):
    images, sizes = torch.zeros(1, side, side, 3, dtype=torch.uint8), torch.full((1, 2), float(side))
    return Batch(images, sizes, objects, torch.tensor([labels]), torch.tensor([5]), images, images[..., 0].bool())


def test_top_k_matching():
    objects = torch.tensor([[[10.0, 10, 8, 8, 0], [14, 10, 8, 8, 0], [50, 50, 8, 8, 0], [90, 90, 8, 8, 0]]])
    centres = [(10, 10), (9, 10), (7, 10), (13, 10), (50, 50), (90, 90)]
    boxes = torch.tensor([[[x, y, 8.0, 8, 0] for x, y in centres]])
    found, _ = match(torch.zeros(1, 6, 1), boxes, batch_of(objects, [0, 0, IGNORED, PADDING]), Recipe(), top_k=2)
    assert (found.row.tolist(), found.column.tolist()) == ([0, 1, 3], [0, 0, 1])
    assert found.ignored.tolist() == [[False, False, False, False, True, False]]


def test_dynamic_k_matching():
    # The first object has three close boxes, so k = 2. The second loses its cheapest to the first, and takes another.
    objects = torch.tensor([[[20.0, 20, 20, 20, 0], [20, 20, 10, 10, 0], [1, 1, 1, 1, 1]]])
    boxes = torch.tensor([[[20.0, 20, s, s, 0] for s in (19, 20, 22)] + [[60, 60, 4, 4, 0]]])
    found = diffusiondet.match(
        torch.zeros(1, 4, 1), boxes, None, batch_of(objects, [0, 0, PADDING]), PRESETS["coco"][1]
    )
    assert (found.row.tolist(), found.column.tolist()) == ([0, 1, 2], [0, 0, 1])


def test_giou_equals_torchvisions():
    from torchvision.ops import box_convert, generalized_box_iou

    a, b = torch.tensor(random_boxes(np.random.default_rng(0), 2, 30))
    wanted = generalized_box_iou(*(box_convert(x[:, :4], "cxcywh", "xyxy") for x in (a, b)))
    torch.testing.assert_close(diffusiondet.generalised_iou(a[:, None], b)[1], wanted)


def test_angle_targets_peak_at_the_bin_and_wrap_round():
    targets = diffusiondet.angle_targets(torch.tensor(math.radians(89.5)))
    assert targets[179] == 1 and targets[0] == targets[178] == pytest.approx(math.exp(-1 / 72))


def test_federated_classes_hold_those_present():
    batch = batch_of(torch.ones(1, 3, 5), [7, 90, PADDING])._replace(class_images=torch.arange(100))
    chosen = diffusiondet.federated_classes(batch, 50)
    assert chosen.sum() == 50 and chosen[7] and chosen[90] and not chosen[0]


def test_rare_classes_are_repeated_by_the_root_of_their_rarity(samples):
    common, rare = samples[0], replace(samples[1], names=("buoy",) * len(samples[1].names))
    batches = Batches([rare] + [common] * 99, TINY, replace(QUICK, repeat_below=0.0625))
    drawn = [batches.sample_at(number) is rare for number in range(200 * batches.epoch)]
    assert sum(drawn) / 200 == pytest.approx(2.5, abs=0.15)


def test_the_papers_weights():
    box, target = torch.tensor([[[12.0, 10, 8, 8, 0]]]), torch.tensor([[[10.0, 10, 8, 8, 0]]])
    losses = detection_loss(torch.zeros(1, 1, 1), box, batch_of(target, [0]), Recipe(), encoder=False)
    assert losses.tolist() == pytest.approx([2 * 0.25 * 0.25 * math.log(2), 2 * 2 / 8, 5 * (1 - 0.6)])


def test_l1_is_the_same_for_every_way_of_writing_a_box():
    ways = torch.tensor([[5, 5, 8, 2, 0.3], [5, 5, 8, 2, 0.3 + math.pi], [5, 5, 2, 8, 0.3 - math.pi / 2]])
    assert l1(ways, ways[:1].expand(3, 5)).max() < 1e-5


def test_the_papers_schedule():
    recipe = PRESETS["paper"][1]
    length = recipe.length(images=4000)
    rates = [recipe.learning_rate_at(i, length) for i in (0, 500, 15_999, 16_000, 22_000)]
    assert length == 24_000 and rates == pytest.approx([4e-5 / 3, 4e-5, 4e-5, 4e-6, 4e-7])


@pytest.mark.parametrize(
    "view", [{"crop": None}, {"crop": 128}, {"crop": 128, "stitched": 1}, {"crop": None, "scales": True}]
)
def test_boxes_follow_the_pixels(samples, view):
    batches, checked = Batches(samples, replace(TINY, resize=Resize(160, 160)), replace(QUICK, **view)), 0
    for number in range(30):
        image, boxes, labels, *_ = batches.view(number)
        for outline in corners(boxes[labels == 0]):
            inside = cv2.fillConvexPoly(np.zeros(image.shape[:2], np.uint8), outline.round().astype(np.int32), 1)
            assert image[inside > 0].mean() > 70  # the sea is about 18
            checked += 1
    assert checked > 15


def test_a_run_resumes_with_its_own_recipe_after_its_preset_has_changed(cli, tmp_path, monkeypatch):
    command = "train", write_dataset(tmp_path / "data", 2, 128), "--out", tmp_path / "run", "--device", "cpu"
    monkeypatch.setattr("diffdet.training.loop.initial_model", lambda spec, *_: build_model(spec))
    monkeypatch.setitem(PRESETS, "small", (TINY, replace(QUICK, iterations=2)))
    assert cli(*command)[0] == 0
    saved = Checkpoint.read(path := tmp_path / "run" / loop.CHECKPOINT_FILE)
    for name in ("rollout_steps", "repeat_crowded", "zoom", "holdout", "labels", "thermal", "untaught", "history"):
        del saved.progress[name]  # as the first release wrote it
    saved.progress.update(iteration=1, rate=saved.progress.pop("learning_rate"))
    path.write_bytes(saved.to_bytes())
    monkeypatch.setitem(PRESETS, "small", (replace(TINY, stages=1), replace(QUICK, muon=False, stitched=0.5)))
    assert_refused(cli(*command, "--resume", "--batch", 3), "batch 2, and now 3")
    assert cli(*command, "--resume")[0] == 0
    assert (Checkpoint.read(path).progress["iteration"], Checkpoint.read(path).model.spec.stages) == (2, 2)


@pytest.mark.parametrize("labels", [[PADDING], [0]])
@pytest.mark.parametrize("preset", ["paper", "diffusiondet-o", "lvis"])
def test_presets_take_a_step_even_without_objects(preset, labels):
    spec, recipe = PRESETS[preset]
    model = build_model(replace(spec, classes=("ship",), stages=1), pretrained=preset == "paper").train()
    freeze(model)
    batch = batch_of(torch.tensor([[[30.0, 30, 20, 10, 0]]]), labels)
    objective(model, batch._replace(images=batch.images.random_(256)), replace(recipe, boxes=10)).sum().backward()
    body = model.pyramid.body
    assert all(p.grad is None for p in body.layer1.parameters()) and not body.layer3[0].bn1.training
    assert all(p.grad.isfinite().all() for p in body.layer2.parameters())
    assert any(p.grad.any() for p in body.layer2.parameters())


def test_the_loss_falls(samples, tmp_path):
    batch = Batches(samples, TINY, replace(QUICK, batch=8))[0]
    before = objective(tiny_model().train(), batch, QUICK)
    after = objective(run(samples, tmp_path / "run", replace(QUICK, iterations=150)).model.train(), batch, QUICK)
    assert after[1:].sum() < 0.75 * before[1:].sum()


def test_an_interrupted_run_resumes_to_the_same_weights(samples, tmp_path, monkeypatch):
    whole, calls = run(samples, tmp_path / "whole"), iter(range(3))

    def interrupted(*arguments, forward=Objective.forward):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return forward(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Objective, "forward", interrupted)
        run(samples, tmp_path / "parts", save_seconds=0)
    assert Checkpoint.read(tmp_path / "parts" / "checkpoint.safetensors").progress["iteration"] == 3
    with pytest.raises(DiffdetError, match="--resume"):
        run(samples, tmp_path / "parts")
    with pytest.raises(DiffdetError, match="batch 2, and now 3"):
        run(samples, tmp_path / "parts", replace(QUICK, batch=3), resume=True)
    moved = [replace(samples[0], boxes=samples[0].boxes + np.eye(5)[0]), *samples[1:]]
    with pytest.raises(DiffdetError, match="other labelled boxes"):
        run(moved, tmp_path / "parts", resume=True)
    torch.testing.assert_close(
        run(samples, tmp_path / "parts", resume=True).model.state_dict(), whole.model.state_dict()
    )


def test_fine_tuning_keeps_the_classes_that_it_shares():
    old = tiny_model()
    old.spec = replace(old.spec, classes=("Cargo ship", *old.spec.classes[1:]))
    new = initial_model(replace(TINY, classes=("car", "bus", "cargo_ship")), old, batches=None)
    for layer in ("encoder.classify", "stages.1.classify.2"):
        assert torch.equal(new.get_submodule(layer).weight[2], old.get_submodule(layer).weight[0])


def test_train_command(cli, samples, tmp_path):
    command = ["train", tmp_path / "data", "--out", tmp_path / "run", "--init", "builtin"]
    assert_refused(cli(*command, "--classes", "ship,whale"), "whale")
    assert_refused(cli(*command, "--preset", "huge"), "huge")
    assert not (tmp_path / "run").exists()
    killed = tmp_path / ".diffdet-draft-of-a-killed-run"
    (killed / "content" / "tiles").mkdir(parents=True)
    code, out, err = cli(*command, "--iterations", 2, "--batch", 2, "--crop", 64)
    assert code == 0 and "diffdet export" in out and "2/2" in err and not killed.exists()
    assert Checkpoint.read(tmp_path / "run").model.spec.classes == ("ship",)


def test_surplus_boxes_on_an_object_are_not_called_background():
    target, recipe = torch.tensor([[[10.0, 10, 8, 8, 0]]]), replace(PRESETS["small"][1], top_k=1)
    logits = torch.zeros(1, 3, 1, requires_grad=True)
    boxes = torch.tensor([[[x, 10.0, 8, 8, 0] for x in (10, 10.5, 15)]])
    detection_loss(logits, boxes, batch_of(target, [0]), recipe, encoder=False).sum().backward()
    assert logits.grad.flatten().sign().tolist() == [-1, -1, 1]


@pytest.mark.parametrize("shape", [(32, 200), (90, 20)])
@pytest.mark.parametrize(("bf16", "error"), [(False, 0.01), (True, 0.03)])
def test_muons_update_keeps_the_directions_and_evens_the_sizes(shape, bf16, error, monkeypatch):
    monkeypatch.setattr("diffdet.training.optimizer.has_bf16", lambda _: bf16)
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.manual_seed(0)), full_matrices=False)
    sizes = left.T @ orthogonalise(left * torch.logspace(0, -2, min(shape)) @ right) @ right.T
    assert sizes.diag().min() > 0.6 and sizes.max() < 1.25 and (sizes - sizes.diag().diag()).abs().max() < error


def test_a_scene_is_cut_into_tiles_with_their_objects(tmp_path):
    (scene,) = read_dataset(write_dataset(tmp_path / "data", 1, 512))
    assert list(cut_scenes([scene], TINY, tmp_path / "tiles", 0, None, ReadOptions())) == [scene]
    tiles = list(cut_scenes([scene], TINY, tmp_path / "tiles", 200, 90, ReadOptions()))
    assert len(tiles) == 16 and sum((~tile.difficult).sum() for tile in tiles) >= len(scene.boxes)
    assert any(tile.difficult.any() for tile in tiles)
    for tile in tiles:
        x, y = tile.boxes[~tile.difficult, :2].astype(int).T
        assert (cv2.blur(read_image(tile.image), (5, 5))[y, x] > 70).all()


def test_two_processes_under_torchrun_learn_from_both_their_shares(samples, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import os, sys, torch
from diffdet.cli import main
from diffdet.training import loop

def forward(self, batch, real=loop.Objective.forward):
    torch.save((dict(self.model.named_parameters()), batch.images), f"{os.environ['RANK']}.pt")
    return real(self, batch)

loop.Objective.forward = forward
sys.exit(main("train data --out run --init builtin --iterations 3 --batch 4 --crop 64 --device cpu".split()))
""")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address, script]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("diffdet export") == 1, result.stderr
    (first, seen), (second, also_seen) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(seen) == len(also_seen) == 2 and not torch.equal(seen, also_seen)
    assert Checkpoint.read(tmp_path / "run").progress["iteration"] == 3
