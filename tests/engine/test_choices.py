"""Choosing classes, the NMS threshold, the scale and a deadline."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from diffdet import Detector, DiffdetError, Video
from diffdet.data.images import read_image
from diffdet.data.simulation import radar_scene
from diffdet.data.video import video_writer
from diffdet.engine import crowds, deadline
from diffdet.engine.sampling import HostRun
from diffdet.geometry import iou
from support import assert_same

SCENE, SHIPS = radar_scene(128, 256)
QUICK = {"boxes": 40, "steps": 1}


@pytest.fixture(scope="module")
def detector():
    return Detector(backend="onnxruntime")


@pytest.mark.parametrize("tile", [0, 128])
def test_chosen_classes_are_those_of_the_whole_result(detector, tile):
    options = {"score": 0, "tile": tile, **QUICK}
    scene = np.hstack([SCENE[:, :128], 255 - SCENE[:, 128:]])  # a bright sea draws guesses of the other classes
    all_classes = detector(scene, **options)
    expected = all_classes[all_classes.labels != 0]
    assert len(expected) < len(all_classes)
    assert_same(detector(scene, classes=[" Person", 2, "3"], **options), expected)
    assert_same(next(detector.steps(scene, classes="ship", **options)), all_classes[all_classes.labels == 0])


def test_detections_are_indexed_and_iterated(detector):
    found = detector(radar_scene()[0], score=0, **QUICK)
    expected = list(zip(found.names, found.scores.tolist(), strict=True))
    assert [(detection.name, detection.score) for detection in found] == expected
    np.testing.assert_array_equal(found[-1].corners, found.corners[-1])
    assert [len(found[which]) for which in ([], [2, 0], slice(3), found.scores > 1)] == [0, 2, 3, 0]
    with pytest.raises(IndexError):
        found[np.ones(len(found) + 1, bool)]


def test_the_nms_threshold_bounds_the_overlaps(detector):
    for threshold, least in ((0.05, 0), (0.9, 0.5)):
        boxes = detector(SCENE, nms=threshold, classes="ship", score=0, **QUICK).boxes
        assert least <= np.triu(iou(boxes, boxes), 1).max() <= threshold + 1e-4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"classes": ["boat"]}, "choose from ship"),
        ({"classes": [4]}, "no class 4"),
        ({"classes": []}, "empty"),
        ({"nms": 1.5}, "nms must be"),
        ({"scale": 0}, "scale must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"scale": 0.2, "tile": 4096}, "lower tile"),
    ],
)
def test_bad_choices_are_named(detector, options, words):
    with pytest.raises(DiffdetError, match=words):
        detector(SCENE, **options)


def test_a_scale_gives_what_the_enlarged_image_gives_in_the_original_pixels(detector):
    coarse = cv2.resize(SCENE, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    expected = detector(cv2.resize(coarse, None, fx=2, fy=2))
    expected.boxes[:, :4] /= 2
    assert_same(detector(coarse, scale=2), expected)
    tiled = detector(coarse, scale=2, tile=128, overlap=64)
    assert (iou(expected.above(0.7).boxes, tiled.boxes).max(1) > 0.5).all() and len(tiled) <= len(expected) + 1


def test_a_scale_shrinks_fine_imagery(detector):
    found = detector(cv2.resize(SCENE, None, fx=8, fy=8, interpolation=cv2.INTER_NEAREST), scale=0.125)
    assert iou(SHIPS * [8, 8, 8, 8, 1], found.boxes).max(1).min() > 0.4


@pytest.mark.parametrize("scale", [0.125, 0.3, 1.5, 6, 16])
def test_tiles_and_the_parts_of_crowds_keep_the_scale_and_the_model_its_size(detector, scale):
    settings = detector.settings(scale=scale)
    tile = (settings.tiling((20_000, 30_000)).tile,) * 2
    assert settings.manifest.resize.factor(tile) == scale and settings.manifest.resize.canvas(tile) == (640, 640)
    parts = crowds.for_parts(tile, settings)
    assert parts.manifest.resize.factor((parts.tiling(tile).tile,) * 2) == pytest.approx(scale, rel=0.02)


@pytest.fixture
def clock_double(monkeypatch):
    """The backbone takes 10 ms and a step 4, and no other time passes."""
    now = [0.0]

    def taking(seconds, method):
        def timed(self):
            now[0] += seconds
            method(self)

        return timed

    monkeypatch.setattr(HostRun, "encode", taking(0.010, HostRun.encode))
    monkeypatch.setattr(HostRun, "step", taking(0.004, HostRun.step))
    monkeypatch.setattr(deadline, "monotonic", lambda: now[0])


@pytest.mark.parametrize(
    ("milliseconds", "tile", "steps", "late"),
    [(5, 0, 1, True), (17, 0, 1, False), (23, 0, 3, False), (99, 0, 4, False), (45, 96, 3, False), (5, 96, 1, True)],
)
def test_a_deadline_takes_the_steps_that_fit(detector, clock_double, tmp_path, milliseconds, tile, steps, late):
    with video_writer(tmp_path / "a.mp4", 10) as add:
        for _ in range(4):
            add(SCENE[:64, :128])
    with Video(tmp_path / "a.mp4") as video:
        results = list(detector.watch(video, deadline_ms=milliseconds, steps=4, boxes=10, tile=tile))
    assert [(result.steps, result.late) for result in results[2:]] == [(steps, late)] * 2


def test_a_crowd_is_still_split_when_the_deadline_leaves_time(detector, shared):
    image = read_image(shared / "field/crowded/four.png")[:512, :640]
    settings = replace(detector.settings(), manifest=replace(detector.settings().manifest, boxes=30))
    found, steps, late = deadline.Deadline(detector, settings, 1e9).detect(image)
    assert (steps, late) == (settings.steps, False) and len(found) > 30 / 6
    assert_same(found, detector.runner(settings).detect_one(image)[0])
