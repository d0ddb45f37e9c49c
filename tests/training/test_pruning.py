from dataclasses import replace

import pytest
import torch
from diffdet import DiffdetError
from diffdet.data.labels import read_dataset
from diffdet.engine.bundle import BUILTIN
from diffdet.models.checkpoint import Checkpoint, read_model
from diffdet.models.families import build_model
from diffdet.training.batches import Batches
from diffdet.training.presets import Recipe
from diffdet.training.pruning import best_channels, prune, pruned_spec
from support import TINY, assert_refused, write_dataset


def test_copies_and_dead_channels_are_dropped_first():
    a, b, c = torch.randn(3, 4, 8, 8, generator=torch.manual_seed(0))
    kept = best_channels([torch.stack([a, 0 * a, 5 * a, b, 0.1 * c], 1)], 3).tolist()
    assert kept in ([0, 3, 4], [2, 3, 4])


def test_a_pruned_model_gives_nearly_the_same_features_and_can_be_stored(tmp_path):
    whole = read_model(BUILTIN)
    batches = Batches(read_dataset(write_dataset(tmp_path / "data", 4, 256)), whole.spec, Recipe(batch=24, crop=128))
    slim = prune(whole, replace(whole.spec, widths=(32, 48, 64), encoder_width=48), *batches[0][:2])
    (tmp_path / "model.safetensors").write_bytes(Checkpoint(slim).to_bytes())
    slim, unseen = read_model(tmp_path), batches[1]
    assert slim.pyramid.body.layer3[1].conv2.out_channels == 64
    with torch.no_grad():
        for before, after in zip(whole.pyramid(*unseen[:2]), slim.pyramid(*unseen[:2]), strict=True):
            assert (before - after).square().mean() < 0.25 * before.var()


def test_what_cannot_be_pruned_is_refused(cli, tmp_path):
    command = "train", write_dataset(tmp_path / "data", 2, 128), "--out", tmp_path / "run", "--crop", 64
    assert_refused(cli(*command, "--prune", "16,32,64"), "--init")
    assert_refused(cli(*command, "--init", "builtin", "--prune", "16,32"), "one number for each")
    assert_refused(cli(*command, "--init", "builtin", "--prune", "128,32,64"), "lower --prune")
    with pytest.raises(DiffdetError, match="ResNet-18"):
        build_model(pruned_spec(replace(TINY, backbone="resnet50"), (16, 32, 64)))
