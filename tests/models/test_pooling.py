"""RoIAlign in PyTorch and through the kernel's source under the simulator."""

import numpy as np
import pytest
import torch
from diffdet.models import kernels
from diffdet.models.pooling import box_levels, roi_align
from diffdet.models.spec import PoolSpec
from support import from_xyxy, random_boxes


@pytest.fixture(params=["torch", "kernel"])
def pool(request):
    if request.param == "kernel":
        request.getfixturevalue("simulated_kernels")
    return roi_align if request.param == "torch" else kernels.roi_align


def boxes_of(rois):
    return torch.tensor(rois[:, 1:] if rois.shape[1] == 6 else from_xyxy(rois[:, 1:]))


def pool_recorded(pool, maps, rois, spec):
    """Pool every RoI from every image, and keep each from its own image, in the recordings' layout."""
    maps = [torch.tensor(m).permute(0, 2, 3, 1) for m in maps]
    pooled = pool(maps, boxes_of(rois).expand(len(maps[0]), -1, -1), spec)
    return pooled[rois[:, 0].astype(int), np.arange(len(rois))].transpose(1, 2).unflatten(2, (7, 7))


@pytest.mark.parametrize("samples", [2, 0])
@pytest.mark.parametrize(
    ("rois", "key"), [("hrois", "roi_align_sr{}_aligned1"), ("rrois", "roi_align_rotated_sr{}_aligned1_clockwise1")]
)
def test_one_level_with_thin_empty_and_off_image_boxes(ops, pool, rois, key, samples):
    got = pool_recorded(pool, [ops["feat"]], ops[rois], PoolSpec(strides=(4,), samples=samples))
    np.testing.assert_allclose(got, ops[key.format(samples)], atol=1e-5)


@pytest.mark.parametrize(
    ("key", "levels", "samples"),
    [("5lv_sr2", 5, 2), ("4lv_sr2", 4, 2), ("4lv_sr0", 4, 0), ("rotated", 4, 2), ("d2", 4, 2)],
)
def test_several_levels_with_boxes_at_their_boundaries(ops, pool, key, levels, samples):
    rois = ops["ml_rrois" if key == "rotated" else "ml_hrois"]
    spec = PoolSpec(strides=(4, 8, 16, 32, 64)[:levels], samples=samples)
    np.testing.assert_array_equal(box_levels(boxes_of(rois), spec), ops[f"ml_{key}_levels"])
    got = pool_recorded(pool, [ops[f"ml_p{2 + i}"] for i in range(levels)], rois, spec)
    np.testing.assert_allclose(got, ops[f"ml_{key}_out"], atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-3)])
@pytest.mark.parametrize("channels", [5, 16])
@pytest.mark.parametrize("samples", [0, 1, 3])
def test_kernel_equals_the_training_operator(simulated_kernels, dtype, tolerance, channels, samples):
    torch.manual_seed(0)
    spec = PoolSpec(strides=(4, 8, 16), bins=5, samples=samples, finest=20)
    maps = [torch.randn(2, 160 // s, 192 // s, channels).to(dtype) for s in spec.strides]
    boxes = torch.tensor(random_boxes(np.random.default_rng(0), 2, 60, sides=(0, 150)))
    torch.testing.assert_close(
        kernels.roi_align(maps, boxes, spec), roi_align(maps, boxes, spec), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("samples", [0, 2])
def test_wild_boxes_read_nothing_outside_the_maps(pool, samples):
    boxes = torch.tensor([[[torch.nan] * 5, [1e30, -1e30, 5, 5, 0], [torch.inf, 0, 9, 9, 1], [1e9, 1e9, 1e7, 1, 0]]])
    pooled = pool([torch.ones(1, 4, 4, 8)], boxes, PoolSpec(strides=(4,), bins=2, samples=samples))
    assert not pooled.nan_to_num().any()


def test_kernel_refuses_impossible_settings(simulated_kernels):
    with pytest.raises(ValueError, match="bins"):
        kernels.roi_align([torch.ones(1, 4, 4, 8)], torch.ones(1, 1, 5), PoolSpec(strides=(4,), bins=0))


def test_gradient_reaches_the_maps():
    spec = PoolSpec(strides=(4, 8), bins=2, finest=6)
    maps = [torch.randn(1, n, n, 2, dtype=torch.float64, requires_grad=True) for n in (6, 3)]
    boxes = torch.tensor([[[10, 12, 9, 5, 0.4], [11, 9, 20, 14, -1]]], dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda *m: roi_align(m, boxes, spec), maps)
