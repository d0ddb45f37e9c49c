"""The paper's claims about rotation."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from diffdet.geometry import paired_iou
from diffdet.geometry.diffusion import ddim_coefficients
from diffdet.models import kernels
from diffdet.models.backbones.steerable import SteerableConv
from diffdet.models.base import StageOutput
from diffdet.models.encoder import ConditionalEncoder, best_boxes
from diffdet.models.pooling import roi_align
from diffdet.models.spec import PoolSpec
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, random_boxes, tiny_model

MODEL = tiny_model(renewal=0.0)


def turn_points(points, angle):
    cos, sin = math.cos(angle), math.sin(angle)
    return points @ points.new_tensor([[cos, sin], [-sin, cos]])


def turn_boxes(boxes, angle):
    return torch.cat([turn_points(boxes[..., :2], angle), boxes[..., 2:4], boxes[..., 4:] + angle], -1)


@given(st.integers(0, 2**32), st.floats(-7, 7))
@torch.no_grad()
def test_turning_the_noise_and_the_prediction_turns_a_ddim_step(seed, angle):
    rng = np.random.default_rng(seed)
    # Predictions far from their conditions, and a wide state, so that the limit on a point's length acts.
    conditions, predicted = torch.tensor(random_boxes(rng, 2, 1, 20)).double()
    state, noise = torch.tensor(rng.normal(0, 3, (2, 1, 20, 8, 2)))

    def step(conditions, predicted, state, noise):
        MODEL.decode = lambda *_: [StageOutput(MODEL.stages[0], torch.zeros(1, 20, 32), predicted)]  # a test double
        return MODEL.step({"conditions": conditions}, state, noise, torch.tensor(ddim_coefficients(4)[1]))[2]

    turned = step(
        turn_boxes(conditions, angle),
        turn_boxes(predicted, angle),
        turn_points(state, angle),
        turn_points(noise, angle),
    )
    torch.testing.assert_close(turned, turn_points(step(conditions, predicted, state, noise), angle), atol=1e-6, rtol=0)


@pytest.mark.parametrize("quarters", [1, 2, 3])
@torch.no_grad()
def test_riroialign_gives_the_same_features_when_image_and_box_turn_together(quarters):
    torch.manual_seed(0)
    stem = SteerableConv(torch.nn.Conv2d(3, 16, 7), with_basis=True)
    image = torch.randn(1, 3, 40, 40)
    boxes = torch.tensor(random_boxes(np.random.default_rng(0), 1, 9, extent=40, sides=(4, 20)))
    centre = torch.tensor([20.0, 20, 0, 0, 0])
    turned = image.rot90(-quarters, (2, 3)), turn_boxes(boxes - centre, quarters * math.pi / 2) + centre

    def change(orientations):
        spec = PoolSpec(strides=(1,), orientations=orientations)
        before, after = (roi_align([stem(x).permute(0, 2, 3, 1)], b, spec) for x, b in ((image, boxes), turned))
        return (before - after).abs().max()

    assert change(8) < 1e-4 and change(1) > 0.1


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 3e-3)])
def test_the_riroialign_kernel_equals_the_operator(simulated_kernels, dtype, tolerance):
    spec = PoolSpec(strides=(4, 8), finest=20, orientations=8)
    maps = [torch.randn(2, n, n, 24).to(dtype) for n in (50, 25)]
    boxes = torch.tensor(random_boxes(np.random.default_rng(0), 2, 40))
    torch.testing.assert_close(
        kernels.roi_align(maps, boxes, spec), roi_align(maps, boxes, spec), atol=tolerance, rtol=0
    )


@torch.no_grad()
def test_a_reresnets_conditional_boxes_turn_with_its_features():
    torch.manual_seed(0)
    encoder = ConditionalEncoder(replace(TINY, backbone="reresnet50", pool=PoolSpec(strides=(4, 8))), pretrained=True)
    features = torch.randn(1, 32, 6, 6)
    turned = features.rot90(-1, (2, 3)).unflatten(1, (-1, 8)).roll(-2, 2).flatten(1, 2)
    centre = torch.tensor([24.0, 24, 0, 0, 0])
    before, after = (best_boxes(encoder([x]), torch.tensor([[48.0, 48]]), 10) - centre for x in (features, turned))
    assert paired_iou(turn_boxes(before, math.pi / 2), after).min() > 0.999
