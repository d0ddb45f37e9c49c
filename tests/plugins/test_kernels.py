"""The kernels' device code against PyTorch, NumPy and the image libraries: on a GPU, and in a simulator on the CPU."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffdet.data.images import resize
from diffdet.engine.bundle import Bundle
from diffdet.engine.postprocess import suppress
from diffdet.engine.settings import Settings
from diffdet.geometry.resize import Resize
from diffdet.models import kernels
from diffdet.models.pooling import Pooling, roi_align
from diffdet.models.spec import PoolSpec
from diffdet.models.stage import Interaction, Norm
from diffdet.plugins.kernels import Nms
from simulated import nms_kernel, resize_kernel
from support import random_boxes, shaken


@pytest.fixture(params=["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def put(request):
    """Copies a tensor or a module to where the device code runs."""
    torch.manual_seed(0)
    if request.param == "simulator":
        request.getfixturevalue("simulated_kernels")
    with torch.no_grad():
        yield lambda thing: copy.deepcopy(thing).to("cuda" if request.param == "cuda" else "cpu")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float16, 3e-3)])
@pytest.mark.parametrize(("channels", "bins", "orientations"), [(1, 20, 1), (3, 7, 1), (96, 5, 8), (256, 7, 1)])
@pytest.mark.parametrize("samples", [0, 2])
def test_roi_align(put, dtype, tolerance, channels, bins, orientations, samples):
    spec = PoolSpec((4, 8, 16), bins, samples, 30, orientations)
    maps = [torch.randn(2, 160 // s, 224 // s, channels).to(dtype) for s in spec.strides]
    boxes = torch.tensor(random_boxes(np.random.default_rng(0), 2, 11, sides=(0, 200)))
    boxes[0, :3] = torch.tensor([[90, 80, 0, 0, 0], [90, 80, 1500, 2, 0.1], [-500, 80, 20, 20, 1]])
    got = kernels.roi_align([put(m) for m in maps], put(boxes), spec)
    torch.testing.assert_close(got.cpu(), roi_align(maps, boxes, spec), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("channels", "dynamic", "bins", "samples", "orientations"),
    [(256, 64, 7, 2, 1), (256, 64, 7, 0, 8), (96, 16, 5, 2, 1), (16, 48, 8, 1, 1), (144, 32, 1, 2, 1)],
)
def test_filtered_roi_align(put, channels, dynamic, bins, samples, orientations):
    spec, layer = PoolSpec((4, 8), bins, samples, 30, orientations), shaken(Interaction(channels, dynamic, bins))
    maps = [torch.randn(2, 160 // s, 224 // s, channels).half() for s in spec.strides]
    boxes = torch.tensor(random_boxes(np.random.default_rng(0), 2, 4, sides=(5, 200)))
    boxes[0, 0, :2] = -500
    matrices = torch.randn(8, 2 * channels * dynamic).half()
    wanted = layer.filter(Pooling([m.float() for m in maps], boxes, spec), matrices + layer.kernels.bias)
    parameters = torch.cat([layer.kernels.bias, *layer.narrow_norm.parameters(), *layer.wide_norm.parameters()]).half()
    filters = *put(matrices).chunk(2, -1), put(parameters)
    got = kernels.filtered_roi_align([put(m) for m in maps], put(boxes), spec, *filters)
    torch.testing.assert_close(got.flatten(0, 1).float().cpu(), wanted, atol=8e-3, rtol=2e-3)


def test_wild_boxes_read_nothing_outside_the_maps(put):
    boxes = torch.tensor([[[torch.nan] * 5, [1e30, -1e30, 5, 5, 0], [torch.inf, 0, 9, 9, 1]]])
    assert not kernels.roi_align([put(torch.ones(1, 4, 4, 8))], put(boxes), PoolSpec(strides=(4,))).nan_to_num().any()


@pytest.mark.parametrize(
    ("batch", "steps", "count", "classes", "levels"),
    [(1, 1, 1, 1, 9), (2, 1, 33, 1, 9), (2, 3, 50, 4, 9), (1, 2, 550, 15, 2**24), (1, 2, 70, 5, 1)],
)
def test_nms(put, batch, steps, count, classes, levels):
    rng = np.random.default_rng(count)
    boxes = torch.tensor(random_boxes(rng, batch, steps, count))
    scores = torch.tensor(rng.integers(0, levels, (batch, steps, count, classes)) / levels).float()
    workspace = torch.full((Nms.workspace_bytes(batch, steps * count),), 255, dtype=torch.uint8)
    tensors = [put(tensor) for tensor in (boxes, scores, torch.full((batch, steps * count, 7), torch.nan), workspace)]
    kernels._launch(nms_kernel(*(tensor.data_ptr() for tensor in tensors), scores.shape, 0.3))
    settings = Settings(replace(Bundle.open().manifest, nms=0.3), steps, count)
    for rows, *image in zip(tensors[2].cpu().numpy(), boxes.numpy(), scores.numpy(), strict=True):
        np.testing.assert_array_equal(rows[rows[:, 6] >= 0], suppress(*image, settings))


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [(300, 417), (33, 70), (96, 128)])
def test_resize(put, antialias, size):
    image, rule = torch.randint(256, (*size, 3), dtype=torch.uint8), Resize(128, 128, antialias=antialias)
    source, canvas = put(image), put(torch.full((*rule.canvas(size), 3), 99, dtype=torch.uint8))
    kernel = resize_kernel(source.data_ptr(), source.shape, source.stride(), rule)
    table = put(torch.empty(kernel.table_bytes, dtype=torch.uint8))
    kernel.canvas, kernel.table = canvas.data_ptr(), table.data_ptr()
    kernels._launch(kernel)
    wanted = resize(image.numpy(), rule)
    np.testing.assert_array_equal(canvas.cpu()[: wanted.shape[0], : wanted.shape[1]], wanted)


@pytest.mark.parametrize("width", [8, 96, 256])
@pytest.mark.parametrize("relu", [False, True])
def test_norm_of_values_whose_squares_overflow_fp16(put, width, relu):
    layer, (x, residual) = shaken(Norm(width, relu)), (300 * torch.randn(2, 3, 7, width)).half()
    for extra in (residual, None):
        got = kernels.norm(put(x), None if extra is None else put(extra), put(layer).half(), relu)
        wanted = layer(x.float(), None if extra is None else extra.float())
        torch.testing.assert_close(got.float().cpu(), wanted, atol=4e-3, rtol=1e-3)


def test_an_overflow_is_not_hidden(put):
    assert kernels.norm(put(torch.full((1, 8), 1e6).half()), None, put(Norm(8)).half(), True).isnan().all()
    cells = torch.zeros(1, 8, 2, 2).half()
    cells[0, 3, 0, 1] = torch.nan
    assert kernels.max_pool(put(cells)).isnan().sum() == 1


def test_merge_and_max_pool(put):
    x, coarser, bias = (torch.randn(shape).half() for shape in ((2, 24, 10, 134), (2, 24, 5, 67), (24,)))
    assert torch.equal(kernels.max_pool(put(x)).cpu(), F.max_pool2d(x, 3, 2, 1))
    wanted = x.float() + bias[:, None, None] + F.interpolate(coarser, scale_factor=2)
    torch.testing.assert_close(kernels.merge(put(x), put(bias), put(coarser)).cpu(), wanted.half())
