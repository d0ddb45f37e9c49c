"""The fused FP16 layers against the PyTorch layers that they replace."""

import pytest
import torch
from diffdet.models.fused import fuse
from diffdet.models.inference import prepare
from support import relative_error, shaken, tiny_model

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50", "test_resnet", "lsknet_t", "swin_b"])
def test_a_fused_pyramid(backbone):
    model = shaken(tiny_model(backbone=backbone))
    image, size = torch.randint(256, (2, 96, 160, 3), dtype=torch.uint8), torch.tensor([[96.0, 160], [71, 133]])
    wanted = model.encode(image, size)
    got = fuse(prepare(model, "cuda", "fp16")).encode(image.cuda(), size.cuda())
    assert max(relative_error(got[level], wanted[level]) for level in model.levels) < 0.01
