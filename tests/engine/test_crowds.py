"""Images with more objects than one pass can find."""

import numpy as np
import pytest
from diffdet import Detector
from diffdet.data.images import read_image
from diffdet.data.labels import read_dataset
from diffdet.data.simulation import radar_scene
from diffdet.engine import crowds
from diffdet.engine.sampling import Finished, Sampler
from diffdet.engine.tiling import TileRunner
from support import assert_same

SIDE = 128


@pytest.fixture(scope="module")
def detector():
    return Detector(backend="onnxruntime")


@pytest.fixture
def passes(monkeypatch):
    """The shape of every job that runs."""
    shapes, start = [], Sampler.start

    def recording_start(self, job):
        shapes.append(job.shape)
        return start(self, job)

    monkeypatch.setattr(Sampler, "start", recording_start)
    return shapes


@pytest.fixture(scope="module")
def patches(shared):
    """The busiest square of each of 64 thermal frames in which it holds at least seven objects."""
    squares = []
    for sample in read_dataset(shared / "data/hit_uav/train"):
        centres = sample.boxes[:, :2]
        neighbours = (abs(centres[:, None] - centres).max(2, initial=0) < 56).sum(1)
        if len(squares) < 64 and neighbours.max(initial=0) >= 7:
            x, y = (centres[neighbours.argmax()] - SIDE / 2).clip(0, [640 - SIDE, 512 - SIDE]).astype(int)
            squares.append(read_image(sample.image)[y : y + SIDE, x : x + SIDE])
    return squares


def mosaic(patches, side):
    return np.vstack([np.hstack(patches[row * side : (row + 1) * side]) for row in range(side)])


def test_a_mosaic_of_8_by_8_keeps_what_2_by_2_finds_in_each(detector, patches, passes):
    apart = sum(len(detector(mosaic(patches[start:], 2))) for start in range(0, 64, 4))
    passes.clear()
    together = len(detector(mosaic(patches, 8)))
    print(f"{together} of {apart}")
    assert apart > 400 and 0.93 * apart <= together <= 1.1 * apart
    assert len(set(passes)) <= 5


def test_four_frames_side_by_side_give_what_they_give_one_by_one(detector, shared):
    image = read_image(shared / "field/crowded/four.png")
    apart = sum(len(detector(image[y : y + 512, x : x + 640])) for y in (0, 512) for x in (0, 640))
    assert len(detector(image)) == pytest.approx(apart, rel=0.07)


def test_chosen_boxes_are_obeyed_and_a_sparse_frame_is_one_pass(detector, patches, passes):
    detector(mosaic(patches, 8), boxes=50)
    detector(radar_scene(512, 640)[0])
    assert passes == [(1, 1024, 1024, 50), (1, 512, 640, detector.settings().boxes)]


def test_steps_and_every_score_split_alike(detector, patches, passes):
    image = mosaic(patches, 4)
    expected = detector(image)
    assert len(passes) > 1
    steps = list(detector.steps(image))
    assert len(steps) == detector.settings().steps
    assert_same(steps[-1], expected)
    assert len(detector(image, score=0.7)) == pytest.approx(len(expected.above(0.7)), abs=2)


@pytest.mark.parametrize("shape", [(4000, 3000), (700, 90), (1024, 1024)])
def test_the_parts_of_an_image_that_was_taken_whole_keep_its_scale(detector, shape):
    settings = detector.settings(tile=0)
    parts = crowds.for_parts(shape, settings)
    tiling = parts.tiling(shape)
    part = min(shape[0], tiling.tile), min(shape[1], tiling.tile)
    assert len(tiling) > 1
    assert parts.manifest.resize.factor(part) == pytest.approx(settings.manifest.resize.factor(shape), rel=0.01)


def test_splitting_a_crowd_loses_no_object_that_is_larger_than_a_part(detector):
    def model_double(jobs):
        """Sees 100 small objects and a harbour in the whole image, and one small object in each part."""
        rows = [[20 + 60 * (i % 10), 20 + 60 * (i // 10), 8, 4, 0, 0.8, 1] for i in range(100)]
        whole = jobs[0].shape.width == 640
        return Finished([np.float32([[320, 320, 500, 200, 0, 0.9, 0], *rows] if whole else rows[33:34])])

    found = TileRunner(model_double, [detector.settings()]).detect_one(radar_scene(640, 640)[0])[0]
    assert found.labels.tolist() == [0, 1, 1, 1, 1] and found.boxes[0, 2] == 500
