"""The CUDA kernels against the PyTorch reference and their host twins."""

import numpy as np
import pytest
import torch
from diffdet.data.images import resize
from diffdet.geometry.resize import Resize
from diffdet.models import kernels
from diffdet.models.pooling import roi_align
from diffdet.models.spec import PoolSpec
from diffdet.plugins import native
from support import random_boxes

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("library")]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float16, 3e-3)])
@pytest.mark.parametrize(("channels", "bins"), [(1, 20), (3, 7), (96, 5), (256, 7)])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align(dtype, tolerance, channels, bins, samples):
    torch.manual_seed(0)
    spec = PoolSpec(strides=(4, 8, 16), bins=bins, samples=samples, finest=30)
    maps = [torch.randn(2, 160 // s, 224 // s, channels).to(dtype) for s in spec.strides]
    boxes = torch.tensor(random_boxes(np.random.default_rng(0), 2, 37, sides=(0, 200)))
    boxes[0, :3] = torch.tensor([[90, 80, 0, 0, 0], [90, 80, 900, 3, 0.1], [-500, 80, 20, 20, 1]])
    got = kernels.roi_align([m.cuda() for m in maps], boxes.cuda(), spec)
    torch.testing.assert_close(got.cpu(), roi_align(maps, boxes, spec), atol=tolerance, rtol=0)


def test_wild_boxes_read_nothing_outside_the_maps():
    boxes = torch.tensor([[[torch.nan] * 5, [1e30, -1e30, 5, 5, 0], [torch.inf, 0, 9, 9, 1]]]).cuda()
    assert not kernels.roi_align([torch.ones(1, 4, 4, 8).cuda()], boxes, PoolSpec(strides=(4,))).nan_to_num().any()


@pytest.mark.parametrize(
    ("batch", "steps", "count", "classes", "levels"),
    [
        (1, 1, 1, 1, 9),
        (2, 1, 33, 1, 9),
        (2, 3, 100, 4, 9),
        (1, 1, 900, 15, 2**24),
        (3, 4, 600, 80, 2**24),
        (1, 2, 70, 5, 1),
    ],
)
def test_nms(batch, steps, count, classes, levels):
    rng = np.random.default_rng(count)
    boxes = torch.tensor(random_boxes(rng, batch, steps, count))
    scores = torch.tensor(rng.integers(0, levels, (batch, steps, count, classes)) / levels).float()

    def run(device):
        tensors = [boxes.to(device), scores.to(device), torch.full((batch, steps * count, 7), torch.nan, device=device)]
        arguments = native.Nms(*(t.data_ptr() for t in tensors), None, steps, batch, count, classes, 0.3)
        workspace = torch.full((arguments.workspace_bytes(),), 255, dtype=torch.uint8, device=device)
        arguments.workspace = workspace.data_ptr()
        arguments.run(torch.cuda.current_stream().cuda_stream if device == "cuda" else None)
        return tensors[2].cpu()

    assert torch.equal(run("cuda"), run("cpu"))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [(300, 417), (33, 70), (96, 128)])
def test_resize(antialias, size):
    image, rule = torch.randint(256, (*size, 3), dtype=torch.uint8), Resize(128, 128, antialias=antialias)
    source, canvas = image.cuda(), torch.full((*rule.canvas(size), 3), 99, dtype=torch.uint8).cuda()
    sizes = *size, *rule.scaled(size), *rule.canvas(size)
    native.Resize(source.data_ptr(), canvas.data_ptr(), 3 * size[1], *sizes, 3, False, antialias).run(0)
    wanted = resize(image.numpy(), rule)
    np.testing.assert_array_equal(canvas.cpu()[: wanted.shape[0], : wanted.shape[1]], wanted)
