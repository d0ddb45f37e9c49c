import io
import re

import numpy as np
import pytest
import torch
from diffdet import Detector
from diffdet.benchmarks.demo import ships
from diffdet.benchmarks.demo.animation import WIDTH, animate, interpolate
from diffdet.benchmarks.demo.trajectory import StepBoxes, record_steps
from diffdet.data.images import read_image
from diffdet.data.results import Detections
from diffdet.data.simulation import radar_scene
from diffdet.geometry import iou
from PIL import Image, ImageSequence
from support import tiny_model


def test_the_command(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(ships, "SCENES", 5)
    code, out, _ = cli("demo", "--out", tmp_path)
    assert code == 0 and "simulated" in out and "step 4: 11 of 11 ships found, 0 other detections" in out
    assert re.search(r"^4 .* [+-]\d+\.\d \[.*\] +(really better|really worse|within noise)$", out, re.M)
    assert "simulated scenes" in (tmp_path / "report.html").read_text()
    assert read_image(tmp_path / "steps.png").shape[0] > read_image(tmp_path / "scene.png").shape[0]
    with Image.open(tmp_path / "steps.gif") as gif:
        assert gif.width == WIDTH and gif.n_frames > 20 and gif.info["loop"] == 0
    assert (tmp_path / "steps.gif").stat().st_size < 700e3


def test_a_model_without_graphs_gets_no_animation():
    with Detector(tiny_model()) as detector:
        scene = ships.SceneDemo(detector)
    assert scene.animation is None and len(scene.lines()) == ships.STEPS


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_the_recorded_boxes_are_those_that_the_model_sees_and_returns(backend, monkeypatch):
    image, objects = radar_scene(128, 256)
    with Detector(backend=backend) as detector:
        steps = record_steps(detector, image, 3)
        for step, detections in zip(steps, detector.steps(image, steps=3), strict=True):
            np.testing.assert_array_equal(step.detections.boxes, detections.boxes)
            assert iou(detections.boxes, step.denoised).max(1).min() > 0.999
        model = detector.bundle.model()
    first, last = (iou(step.noisy, objects).max(1).mean() for step in (steps[0], steps[-1]))
    assert first < last
    if backend != "torch":  # another runtime's rounding may order the conditional boxes differently
        return

    seen, decode = [], type(model).decode

    def recording_decode(self, features, boxes, time):
        seen.append(boxes)
        return decode(self, features, boxes, time)

    monkeypatch.setattr(type(model), "decode", recording_decode)
    with Detector(backend="torch") as detector:
        detector(image, steps=3)
    np.testing.assert_allclose([step.noisy[:, :4] for step in steps], torch.cat(seen)[..., :4], atol=0.02)


def test_a_box_turns_the_shorter_way():
    start, end = np.array([[0, 0, 40, 10, 1.5]]), np.array([[20, 10, 20, 10, -1.5]])
    np.testing.assert_allclose(interpolate(start, end, 0.5), [[10, 5, 30, 10, np.pi / 2]])


def test_the_pauses_show_the_recorded_boxes():
    noisy, denoised = np.array([[100.0, 50, 60, 20, 0]]), np.array([[500.0, 50, 60, 20, 0]])
    detections = Detections(denoised, np.array([0.9]), np.array([0]), ("ship",))
    step = StepBoxes(noisy, denoised, detections.scores, detections)
    gif = Image.open(io.BytesIO(animate(np.zeros((100, WIDTH, 3), np.uint8), [step], 0.5, "")))
    centres = []
    for frame in ImageSequence.Iterator(gif):
        if frame.info["duration"] > 200:
            middle_row = np.array(frame.convert("RGB"))[102]
            centres.append(np.flatnonzero(middle_row.max(1) > 100).mean())
    np.testing.assert_allclose(centres, [100, 500, 500], atol=2)
