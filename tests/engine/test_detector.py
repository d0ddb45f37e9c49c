"""`Detector` on single images, lists and streams: its results, its seeding, and its refusals."""

import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import simulated
from diffdet import Detector, DiffdetError
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.selection import open_backend
from diffdet.engine.bundle import BUILTIN, Bundle
from diffdet.engine.postprocess import suppress, to_detections
from diffdet.engine.sampling import Job, Sampler
from diffdet.engine.settings import Settings
from diffdet.geometry import iou
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import assert_same, random_boxes

SCENE, SHIPS = radar_scene(256, 384)


@pytest.fixture(scope="module")
def detector():
    return Detector(backend="onnxruntime")


def test_the_built_in_model_finds_simulated_ships(detector):
    found = detector(SCENE)
    assert detector.classes == ("ship", "person", "car", "bicycle")
    assert found.names == ["ship"] * len(SHIPS)
    assert iou(SHIPS, found.boxes).max(1).min() > 0.5
    assert sum(path.stat().st_size for path in BUILTIN.iterdir()) <= 30e6


def test_form_of_the_result(detector):
    found = detector(SCENE, steps=2, score=0)
    assert found.boxes.dtype == np.float32 and found.corners.shape == (len(found), 4, 2)
    assert (np.diff(found.scores) <= 0).all() and found.scores[-1] < 0.3
    assert (found.boxes[:, 2] >= found.boxes[:, 3]).all() and (abs(found.boxes[:, 4]) <= math.pi / 2).all()
    np.testing.assert_array_equal(
        detector(SCENE, steps=2).boxes, found.boxes[found.scores >= detector.settings().score]
    )


def test_seeded_by_default_and_unaffected_by_what_ran_before(detector):
    first = detector(SCENE, steps=2)
    other = detector(SCENE, steps=2, seed=1)
    np.testing.assert_array_equal(detector(SCENE, steps=2).boxes, first.boxes)
    assert not np.array_equal(other.boxes, first.boxes)


def test_noise_replaces_the_first_draw(detector):
    noise = detector.settings(seed=5, boxes=30).noise[0]
    np.testing.assert_array_equal(
        detector(SCENE, noise=noise, steps=1).boxes, detector(SCENE, seed=5, boxes=30, steps=1).boxes
    )


@pytest.mark.parametrize("name", ["onnxruntime", "torch"])
def test_different_images_give_the_same_result_alone_and_anywhere_in_a_batch(detector, name):
    sampler = Sampler(open_backend(Bundle.open(), name, "fp32"))
    images = [radar_scene(128, 256, 1)[0], np.zeros((128, 256, 3), np.uint8), radar_scene(128, 256, 2)[0][:110, :240]]
    settings = detector.settings(steps=3, boxes=40, score=0.2)
    alone = [sampler.start(Job([image], settings)).wait()[0] for image in images]
    assert len(alone[0]) and len(alone[2])
    for order in ([0, 1, 2], [1, 2, 0]):
        for index, rows in zip(order, sampler.start(Job([images[i] for i in order], settings)).wait(), strict=True):
            np.testing.assert_allclose(rows, alone[index], atol=0.02)


def test_torch_and_onnxruntime_agree(detector):
    assert_same(Detector(backend="torch", precision="fp32")(SCENE, steps=3), detector(SCENE, steps=3))


def test_every_step_counts_in_the_ensemble(detector):
    boxes = np.float32([[[20 * step, 0, 5, 5, 0]] for step in range(4)])
    assert len(suppress(boxes, np.full((4, 1, 1), 0.9, np.float32), detector.settings(steps=4, boxes=1))) == 4
    each = list(detector.steps(SCENE, steps=3, ensemble="last"))
    np.testing.assert_array_equal(each[-1].boxes, detector(SCENE, steps=3, ensemble="last").boxes)
    assert detector(SCENE, steps=3).scores[0] == max(found.scores[0] for found in each)


@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(1, 60), st.integers(1, 5))
def test_the_nms_kernel_equals_the_numpy_path(seed, steps, count, classes):
    rng = np.random.default_rng(seed)
    boxes, scores = random_boxes(rng, steps, count), np.float32(rng.integers(0, 20, (steps, count, classes)) / 20)
    rows = simulated.nms(boxes, scores, 0.3)
    settings = Settings(replace(Bundle.open().manifest, nms=0.3), steps, count)
    np.testing.assert_array_equal(rows[rows[:, 6] >= 0], suppress(boxes, scores, settings))


def test_a_non_finite_output_raises(detector):
    with pytest.raises(DiffdetError, match="not finite"):
        rows = suppress(np.ones((1, 2, 5)), np.float32([[[0.5], [np.nan]]]), detector.settings())
        to_detections(rows, SCENE.shape, detector.settings())


def test_paths_arrays_grey_and_lists_agree(detector, tmp_path):
    path = tmp_path / "scène.png"
    Image.fromarray(SCENE).save(path)
    expected = detector(SCENE)
    results = detector([path, SCENE[:100], str(path), SCENE[..., 0]])
    for found in (results[0], *results[2:]):
        np.testing.assert_array_equal(found.boxes, expected.boxes)
    assert detector([]) == []


def test_a_stream_that_refills_one_buffer(detector):
    scenes, buffer = [radar_scene(128, 128, seed)[0] for seed in range(3)], np.empty((128, 128, 3), np.uint8)

    def camera():
        for scene in scenes:
            buffer[:] = scene
            yield buffer

    for scene, (_, found) in zip(scenes, detector.stream(camera()), strict=True):
        assert_same(found, detector(scene))


def test_boxes_are_in_pixels_of_the_original_image(detector):
    scene, ships = radar_scene(128, 1024)
    found = detector(scene.repeat(2, 0).repeat(2, 1), tile=0)
    assert iou(ships * [2, 2, 2, 2, 1], found.boxes).max(1).min() > 0.5


@pytest.mark.parametrize("shape", [(1, 1), (5, 3000), (33, 31)])
def test_odd_sizes(detector, shape):
    assert np.isfinite(detector(np.zeros((*shape, 3), np.uint8), score=0, boxes=600).boxes).all()


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 0},
        {"steps": 1.5},
        {"boxes": 10**6},
        {"seed": -1},
        {"score": 30},
        {"score": math.nan},
        {"ensemble": "first"},
        {"steps": 100, "boxes": 4000, "ensemble": "all"},
        {"tile": 10},
        {"overlap": 600},
        {"bands": (1, 2)},
        {"levels": (5, 5)},
        {"encoding": "gamma"},
        {"noise": np.zeros((10, 4))},
        {"noise": np.full((10, 8, 2), np.nan)},
    ],
)
def test_impossible_options(detector, options):
    with pytest.raises(DiffdetError, match=next(iter(options))):
        detector(SCENE, **options)


@pytest.mark.parametrize("image", [SCENE > 9, SCENE[None], SCENE[:0], SCENE.transpose(2, 0, 1), None])
def test_impossible_images(detector, image):
    with pytest.raises(DiffdetError, match="an image must be"):
        detector(image)


def test_import_is_light_and_detection_needs_no_torch():
    Detector(backend="onnxruntime")  # the first use leaves the head's form for a CPU in the cache
    code = (
        "import sys, diffdet.cli; assert 'numpy' not in sys.modules; import numpy;"
        "diffdet.Detector(backend='onnxruntime')(numpy.zeros((8, 8, 3), 'uint8'));"
        "assert not {'torch', 'onnx', 'pycuda'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
