"""The fused pyramid on a CPU: the kernels under the simulator, and test doubles for cuDNN's fused convolutions."""

import pytest
import torch
import torch.nn.functional as F
from diffdet.models.fused import fuse
from diffdet.models.inference import prepare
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
