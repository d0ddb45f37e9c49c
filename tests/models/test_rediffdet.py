import copy
from dataclasses import asdict

import numpy as np
import pytest
import torch
from diffdet import DiffdetError
from diffdet.geometry import paired_iou
from diffdet.geometry.diffusion import ddim_coefficients
from diffdet.models.checkpoint import Checkpoint
from diffdet.models.inference import fold_norms, round_weights
from diffdet.models.spec import ModelSpec
from diffdet.models.stage import SelfAttention
from safetensors.torch import save_file
from support import TINY, random_boxes, tiny_model

IMAGE = torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
SIZE = torch.tensor([[64.0, 96], [40, 70]])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_the_clean_state_gives_back_its_box():
    model, rng = tiny_model(), np.random.default_rng(0)
    features = {"conditions": torch.tensor(random_boxes(rng, 1, 50, sides=(10, 60)))}
    boxes = features["conditions"] + torch.tensor([1.0, -1, 2, 1, 0.05])
    state = model.to_state(boxes, torch.randn(1, 50, 8, 2), features)
    assert paired_iou(model.to_boxes(state, features), boxes).min() > 0.999


def test_what_lies_in_the_padding_does_not_matter():
    model, other = tiny_model(), IMAGE.clone()
    other[1, 40:], other[1, :, 70:] = 0, 255
    torch.testing.assert_close(model.encode(other, SIZE), model.encode(IMAGE, SIZE))


def test_low_scoring_boxes_are_renewed_image_by_image():
    model, (state, noise) = tiny_model(), torch.randn(2, 2, 30, 8, 2)
    inputs = {**model.encode(IMAGE, SIZE), "size": SIZE}, state, noise, torch.tensor(ddim_coefficients(4)[1])
    best = model.step(*inputs)[1].amax(-1)
    next_state = tiny_model(renewal=best.median().item()).step(*inputs)[2]
    assert torch.equal((next_state == noise).flatten(2).all(2), best <= best.median())


def test_with_a_reach_a_box_attends_to_its_neighbours_and_not_to_far_boxes():
    torch.manual_seed(0)
    attention, features = SelfAttention(32, 2, reach=48), torch.randn(1, 6, 32)
    boxes = torch.tensor([[[x, 20, 9, 9, 0.0] for x in (0, 20, 40, 500, 520, 1000)]])
    attended = attention(features, boxes)[:, :3]
    torch.testing.assert_close(attended, attention(features[:, :3], boxes[:, :3]))
    assert not torch.allclose(attended[:, :2], attention(features[:, :2], boxes[:, :2]), atol=0.01)


def test_a_stored_stage_without_a_reach_attends_to_all():
    fields = asdict(TINY)
    del fields["stage"]["reach"]
    assert ModelSpec.from_dict(fields).stage.reach == 0


def test_folding_and_rounding_keep_the_function():
    model = tiny_model()
    for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5)
    wanted, folded = model.encode(IMAGE, SIZE)["p2"], copy.deepcopy(model)
    fold_norms(folded)
    torch.testing.assert_close(folded.encode(IMAGE, SIZE)["p2"], wanted, atol=1e-4, rtol=1e-4)
    assert not any(isinstance(m, torch.nn.BatchNorm2d) for m in folded.modules())
    round_weights(model)
    torch.testing.assert_close(model.encode(IMAGE, SIZE)["p2"], wanted, atol=0.02, rtol=0.01)
    fold_norms(model)
    filters = model.pyramid.body.conv1[0].weight
    torch.testing.assert_close(filters, filters.half().float(), atol=0, rtol=1e-6)


def test_checkpoint_round_trip(tmp_path):
    model = tiny_model()
    (tmp_path / "a").write_bytes(Checkpoint(model).to_bytes())
    loaded = Checkpoint.read(tmp_path / "a").model
    assert loaded.spec == model.spec
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_foreign_files_are_refused(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "foreign")
    (tmp_path / "cut").write_bytes(Checkpoint(tiny_model()).to_bytes()[:-9])
    for name in ("foreign", "cut", "absent"):
        with pytest.raises(DiffdetError, match=name):
            Checkpoint.read(tmp_path / name)


def test_a_checkpoint_cannot_name_a_remote_backbone():
    with pytest.raises(DiffdetError, match="no backbone"):
        tiny_model(backbone="hf-hub:someone/resnet18")
