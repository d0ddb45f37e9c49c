import itertools
import math

import numpy as np
import pytest
from diffdet.geometry import corners, from_corners, gaussian, le90, paired_iou
from diffdet.geometry.boxes import transform
from hypothesis import given
from hypothesis import strategies as st
from support import random_boxes

seeds = st.integers(0, 2**32)


def test_a_positive_angle_turns_clockwise_on_screen():
    outline = corners(np.array([0, 0, 4, 2, math.pi / 2]))
    np.testing.assert_allclose(outline, [[1, -2], [1, 2], [-1, 2], [-1, -2]], atol=1e-12)


@pytest.mark.parametrize("degrees", [0, 90, -90, 45, 135, 180, -37])
@pytest.mark.parametrize("sides", [(40, 10), (10, 40), (20, 20)])
def test_polygon_to_box_in_any_corner_order(degrees, sides):
    box = np.array([[50, 60, *sides, math.radians(degrees)]])
    fitted = from_corners(corners(box)[0][list(itertools.permutations(range(4)))])
    np.testing.assert_allclose(paired_iou(fitted, box.repeat(24, 0)), 1, atol=1e-6)
    np.testing.assert_allclose(fitted[:, :4], np.tile([50, 60, max(sides), min(sides)], (24, 1)), atol=1e-9)


@given(seeds)
def test_any_angle_convention_gives_the_same_rectangle_in_le90(seed):
    boxes = random_boxes(np.random.default_rng(seed), 50)
    boxes[:9, 4] = np.arange(-4, 5) * np.float32(math.pi / 2)
    normal = le90(boxes)
    assert normal.dtype == np.float32
    assert (normal[:, 2] >= normal[:, 3]).all()
    assert (-math.pi / 2 <= normal[:, 4].astype(float)).all() and (normal[:, 4].astype(float) < math.pi / 2).all()
    np.testing.assert_allclose(paired_iou(normal, boxes), 1, atol=1e-4)


@given(seeds, st.floats(-4, 4), st.sampled_from([-1, 1]))
def test_transform_moves_a_box_as_it_moves_its_corners(seed, angle, flip):
    boxes = random_boxes(np.random.default_rng(seed), 10).astype(float)
    linear = 1.7 * np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) * [flip, 1]
    moved = transform(boxes, np.column_stack([linear, [3, -8]]))
    np.testing.assert_allclose(paired_iou(moved, from_corners(corners(boxes) @ linear.T + [3, -8])), 1, atol=1e-5)


def test_the_papers_example_gaussian():
    box = np.array([0, 0, 4 * math.sqrt(2), 2 * math.sqrt(2), math.pi / 4])
    np.testing.assert_allclose(gaussian.covariance(box), np.array([[20, 12], [12, 20]]) / 36)


@given(seeds)
def test_box_to_points_and_back_is_exact(seed):
    rng = np.random.default_rng(seed)
    boxes = random_boxes(rng, 30).astype(float)
    points = gaussian.move_points(rng.normal(size=(30, 8, 2)), boxes)
    np.testing.assert_allclose(paired_iou(gaussian.fit(points), boxes), 1, atol=1e-6)
    np.testing.assert_allclose(gaussian.colour(gaussian.whiten(points, boxes), boxes), points, atol=1e-9)


def test_collapsed_points_still_give_a_usable_box():
    assert np.isfinite(gaussian.move_points(np.ones((8, 2)), np.array([1.0, 2, 3, 4, 0]))).all()
