"""The fused FP16 layers against the PyTorch layers that they replace."""

import copy

import numpy as np
import pytest
import torch
from diffdet.models import kernels
from diffdet.models.fused import fuse
from diffdet.models.inference import prepare
from diffdet.models.pooling import Pooling
from diffdet.models.spec import PoolSpec
from diffdet.models.stage import Interaction
from diffdet.plugins import native
from support import random_boxes, relative_error, shaken, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("library")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def on_gpu(*things):
    return [copy.deepcopy(thing).half().cuda() for thing in things]


@pytest.mark.parametrize(("width", "dynamic", "bins"), [(256, 64, 7), (96, 16, 5), (256, 64, 2)])
@pytest.mark.parametrize(("samples", "orientations"), [(2, 1), (0, 1), (3, 1), (2, 8)])
def test_interaction(width, dynamic, bins, samples, orientations):
    if not native.Interaction.available(width, dynamic, bins):
        pytest.skip("needs compute capability 8.0")
    spec, layer = PoolSpec((4, 8), bins, samples, 30, orientations), shaken(Interaction(width, dynamic, bins))
    maps = [torch.randn(2, 160 // s, 224 // s, width).half().float() for s in spec.strides]
    boxes = torch.tensor(random_boxes(np.random.default_rng(0), 2, 19, sides=(0, 200)))
    boxes[0, 0, 2] = 0
    matrices = (torch.randn(38, 2 * width * dynamic) / 8).half().float()
    wanted = layer.filter(Pooling(maps, boxes, spec), matrices)
    got = kernels.interaction(on_gpu(*maps), boxes.cuda(), spec, *on_gpu(matrices, layer.narrow_norm, layer.wide_norm))
    torch.testing.assert_close(got.flatten(0, 1).float().cpu(), wanted, atol=0.02, rtol=0.005)


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50", "test_resnet", "lsknet_t", "swin_b"])
def test_a_fused_pyramid(backbone):
    model = shaken(tiny_model(backbone=backbone))
    image, size = torch.randint(256, (2, 96, 160, 3), dtype=torch.uint8), torch.tensor([[96.0, 160], [71, 133]])
    wanted = model.encode(image, size)
    got = fuse(prepare(model, "cuda", "fp16")).encode(image.cuda(), size.cuda())
    assert max(relative_error(got[level], wanted[level]) for level in model.levels) < 0.01
