"""The fused pyramid on a CPU: the kernels under the simulator, and test doubles for cuDNN's fused convolutions."""

import pytest
import torch
import torch.nn.functional as F
from diffdet.models import kernels
from diffdet.models.fused import fuse, fuse_filters
from diffdet.models.inference import prepare
from diffdet.models.spec import StageSpec
from stand_in.libraries import simulate
from support import relative_error, shaken, tiny_model


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50", "test_resnet"])
@torch.no_grad()
def test_a_fused_pyramid(simulated_kernels, monkeypatch, backbone):
    def conv_add_relu(x, weight, shortcut, alpha, bias, *geometry):
        return (F.conv2d(x.float(), weight.float(), bias.float(), *geometry) + alpha * shortcut).relu().half()

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", conv_add_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, weight, *rest: conv_add_relu(x, weight, 0, 0, *rest))
    model = shaken(tiny_model(backbone=backbone))
    image, size = torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8), torch.tensor([[64.0, 96], [41, 73]])
    wanted = model.pyramid(image, size)
    got = fuse(prepare(model, "cpu", "fp16")).pyramid(image, size)
    assert 0 < max(map(relative_error, got, wanted)) < 0.005


@torch.no_grad()
def test_a_step_with_the_kernel_that_pools_and_filters(monkeypatch):
    launched = []
    monkeypatch.setattr(kernels, "_launch", lambda kernel: launched.append(type(kernel).__name__) or simulate(kernel))
    model = shaken(tiny_model(stage=StageSpec(width=32, heads=2, dynamic=16, feedforward=64)))
    size = torch.tensor([[64.0, 96]])
    features = {**model.encode(torch.randint(256, (1, 64, 96, 3), dtype=torch.uint8), size), "size": size}
    inputs = *torch.randn(2, 1, 20, 8, 2), torch.tensor([999.0, 0.5, 0.5, 0.5])
    wanted = model.step(features, *inputs)[1]
    features |= {level: features[level].half() for level in model.levels}
    model = fuse(prepare(model, "cpu", "fp16"))
    unfused = model.step(features, *inputs)[1]
    assert fuse_filters(model, True) and "FilteredRoiAlign" not in launched
    launched.clear()
    fused = model.step(features, *inputs)[1]
    assert (launched.count("FilteredRoiAlign"), launched.count("RoiAlign")) == (2, 1)
    assert (fused.logit() - wanted.logit()).abs().quantile(0.75) < 0.02
    assert not fuse_filters(model, False) and torch.equal(model.step(features, *inputs)[1], unfused)
    assert not fuse_filters(prepare(tiny_model(), "cpu", "fp16"), True)  # its 8 dynamic channels are half a tile
