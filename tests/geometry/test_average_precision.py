import numpy as np
import pytest
from diffdet.geometry.average_precision import FALSE_ALARM, HIT, IGNORED, average_precision, match


def test_outcomes():
    objects = np.array([[10, 10, 8, 8, 0], [50, 50, 8, 8, 0]], float)
    detections = np.array([objects[0], objects[0], objects[1], objects[1], [90, 90, 8, 8, 0]])
    outcomes = match(detections, objects, np.array([False, True]), 0.5)
    assert outcomes.tolist() == [HIT, FALSE_ALARM, IGNORED, IGNORED, FALSE_ALARM]


def test_area_under_the_envelope():
    outcomes = np.array([HIT, FALSE_ALARM, IGNORED, HIT, HIT])
    assert average_precision(-np.arange(5.0), outcomes, 4) == pytest.approx((1 + 3 / 4 + 3 / 4) / 4)
    assert average_precision(np.zeros(0), np.zeros(0, int), 4) == 0


@pytest.mark.parametrize("threshold", [0.5, 0.75])
@pytest.mark.parametrize("label", [0, 1, 2])
@pytest.mark.parametrize("rule", ["area", "11-point"])
def test_recorded_average_precision(ops, label, threshold, rule):
    truth, detections = ops["map_gt"], ops["map_det"]
    truth, detections = truth[truth[:, 1] == label], detections[detections[:, 1] == label]
    scores, outcomes = [], []
    for image in np.unique(detections[:, 0]):
        objects, in_image = truth[truth[:, 0] == image], detections[detections[:, 0] == image]
        if image == 4:
            objects = objects[:0]  # upstream forgets the objects of an image that has only difficult ones
        in_image = in_image[np.argsort(-in_image[:, 7])]
        scores.append(in_image[:, 7])
        outcomes.append(match(in_image[:, 2:7], objects[:, 3:], objects[:, 2] > 0, threshold))
    got = average_precision(np.concatenate(scores), np.concatenate(outcomes), (truth[:, 2] == 0).sum(), rule)
    assert got == pytest.approx(ops[f"map_{rule.replace('-', '')}_{threshold}_ap"][label], abs=1e-6)
