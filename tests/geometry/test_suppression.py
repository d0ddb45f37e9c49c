import numpy as np
import pytest
import simulated
from diffdet.geometry import iou, nms
from hypothesis import given
from hypothesis import strategies as st
from support import from_xyxy, random_boxes


def through_kernel(boxes, scores, threshold, labels=None):
    labels = np.zeros(len(boxes), int) if labels is None else labels
    table = np.zeros((len(boxes), labels.max() + 1), np.float32)
    table[np.arange(len(boxes)), labels] = scores
    boxes = np.float32(boxes)
    rows = simulated.nms(boxes[None], table[None], threshold)
    order = np.argsort(-np.asarray(scores), kind="stable")
    np.testing.assert_array_equal(rows[:, :5], boxes[order])
    return order[rows[:, 6] >= 0]


@pytest.fixture(params=["numpy", "kernel"])
def suppress(request):
    return nms if request.param == "numpy" else through_kernel


@pytest.mark.parametrize("per_class", ["", "_per_class"])
@pytest.mark.parametrize(("kind", "threshold"), [("_rotated", 0.1), ("_rotated", 0.6), ("", 0.5)])
def test_recordings(ops, suppress, kind, threshold, per_class):
    boxes = ops["nms_rboxes"] if kind else from_xyxy(ops["nms_hboxes"])
    kept = suppress(boxes, ops["nms_scores"], threshold, ops["nms_labels"] if per_class else None)
    np.testing.assert_array_equal(kept, ops[f"nms{kind}{per_class}_keep_{threshold}"])


def test_a_box_without_area_neither_suppresses_nor_is_suppressed(suppress):
    boxes = np.array([[5, 5, 0, 0, 0], [5, 5, 8, 8, 0], [5, 5, 0, 4, 0], [5, 5, 8, 7, 0]])
    assert suppress(boxes, [0.9, 0.8, 0.7, 0.6], 0.1).tolist() == [0, 1, 2]


def test_ships_moored_side_by_side_at_45_degrees_both_survive(suppress):
    boxes = np.array([[50, 50, 100, 10, np.pi / 4], [58, 42, 100, 10, np.pi / 4]])
    assert suppress(boxes, [0.9, 0.8], 0.1).tolist() == [0, 1]


@given(st.integers(0, 2**32), st.integers(0, 400), st.floats(0, 0.9))
def test_equals_the_plain_greedy_loop(seed, count, threshold):
    rng = np.random.default_rng(seed)
    boxes, scores, labels = random_boxes(rng, count), rng.integers(1, 50, count) / 50, rng.integers(0, 2, count)
    beats = (iou(boxes, boxes) > threshold) & (labels[:, None] == labels)
    wanted = []
    for row in np.argsort(-scores, kind="stable"):
        if not beats[wanted, row].any():
            wanted.append(row)
    assert nms(boxes, scores, threshold, labels).tolist() == wanted
