"""The demo's record of each step, through the TensorRT runner. No GPU runs here."""

import numpy as np
from diffdet import Detector
from diffdet.benchmarks.demo.trajectory import record_steps
from diffdet.data.simulation import radar_scene
from support import assert_same


def test_the_recorded_steps_are_those_of_a_detection(gpu):
    image = radar_scene(128, 256)[0]
    with Detector(None, "tensorrt", "fp32") as detector:
        expected = detector(image, steps=2)
        first, last = record_steps(detector, image, 2)
    assert_same(last.detections, expected)
    assert np.isfinite(last.noisy).all() and not np.allclose(first.noisy, last.noisy)
