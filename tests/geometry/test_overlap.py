"""IoU in NumPy, in PyTorch and through the kernels' source."""

import math

import diffdet
import numpy as np
import pytest
import torch
from diffdet.geometry import corners, iou, paired_iou
from diffdet.geometry.overlap import intersection
from hypothesis import given
from hypothesis import strategies as st
from shapely import Polygon
from simulated import paired_iou as through_kernel
from support import random_boxes


@pytest.fixture(params=["numpy", "torch", "kernel"])
def pairwise(request):
    if request.param == "kernel":
        return through_kernel
    if request.param == "torch":
        return lambda a, b: paired_iou(*(torch.tensor(np.array(x), dtype=torch.float32) for x in (a, b))).numpy()
    return lambda a, b: iou(a, b).diagonal()


def test_recorded_pairs(ops, pairwise):
    np.testing.assert_allclose(pairwise(ops["iou_a"], ops["iou_b"]), ops["iou_pairs_exact"], atol=1e-5)


def test_recorded_matrix(ops, pairwise):
    a, b = ops["iou_set_a"], ops["iou_set_b"]
    got = pairwise(np.repeat(a, len(b), 0), np.tile(b, (len(a), 1)))
    np.testing.assert_allclose(got.reshape(len(a), -1), ops["iou_matrix"], atol=1e-5)
    np.testing.assert_allclose(diffdet.geometry.iou(a, b), ops["iou_matrix"], atol=1e-5)


def test_recorded_intersection_over_first(ops):
    rows = (ops["iou_names"] != "same_box_plus_pi") & (ops["iou_a"][:, 2:4].prod(1) > 0)
    a, b = ops["iou_a"][rows].astype(float), ops["iou_b"][rows].astype(float)
    np.testing.assert_allclose(intersection(a, b) / a[:, 2:4].prod(1), ops["iof_pairs"][rows], atol=1e-5)


TRICKY = (0, 0, 180.6422271729, 136.3633728027, 0.9559648633)


@pytest.mark.parametrize(
    ("a", "b", "wanted"),
    [
        (TRICKY, TRICKY, 1),
        ((46.83, 44.03, 3.9, 1.63, 0), (46.83, 44.03, 1.63, 3.9, 1.45), 0.8548),
        ((160, 153, 230, 23, math.radians(-37)), (190, 127, 80, 21, math.radians(-46)), 0.2655),
        ((5, 5, 0, 0, 0), (5, 5, 4, 4, 0.3), 0),
        ((5, 5, 0, 3, 1), (5, 5, 0, 3, 1), 0),
    ],
)
def test_cases_that_other_libraries_got_wrong(pairwise, a, b, wanted):
    np.testing.assert_allclose(pairwise([a, b], [b, a]), wanted, atol=1e-4)


@given(st.integers(0, 2**32), st.booleans())
def test_agrees_with_polygon_clipping(seed, on_grid):
    a, b = random_boxes(np.random.default_rng(seed), 2, 20, extent=30, sides=(1, 40)).astype(float)
    if on_grid:  # many coincident edges and corners
        for boxes in (a, b):
            boxes[:, :4], boxes[:, 4] = np.ceil(boxes[:, :4] / 8) * 8, np.round(boxes[:, 4]) * math.pi / 2
    pairs = [(Polygon(p), Polygon(q)) for p, q in zip(corners(a).round(9), corners(b).round(9), strict=True)]
    wanted = [p.intersection(q).area / p.union(q).area for p, q in pairs]
    np.testing.assert_allclose(iou(a, b).diagonal(), wanted, atol=1e-7)
    np.testing.assert_allclose(through_kernel(a, b), wanted, atol=1e-5)


def test_gradient_is_that_of_the_area():
    a, b = torch.tensor(random_boxes(np.random.default_rng(0), 2, 12, extent=20, sides=(10, 40))).double()
    assert torch.autograd.gradcheck(paired_iou, (a.requires_grad_(), b.requires_grad_()))


def test_gradient_is_finite_for_identical_upright_boxes():
    box = torch.tensor([[5.0, 5, 4, 2, 0]], requires_grad=True)
    paired_iou(box, box.detach()).sum().backward()
    assert box.grad.isfinite().all()


def test_empty_and_misshapen_input():
    assert iou([], np.ones((3, 5))).shape == (0, 3)
    with pytest.raises(ValueError, match=r"\(n, 5\)"):
        iou(np.ones((2, 4)), np.ones((2, 5)))
