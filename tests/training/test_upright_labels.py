from dataclasses import replace

import numpy as np
import pytest
import torch
from diffdet.data.labels import read_dataset
from diffdet.geometry.boxes import from_xyxy, le90, to_xyxy
from diffdet.geometry.overlap import paired_iou
from diffdet.models.spec import DIFFUSIONDET
from diffdet.training import loop
from diffdet.training.orientation import orient_labels
from diffdet.training.presets import Recipe
from support import TINY, write_dataset


def as_hulls(samples, upright=True):
    return [
        replace(s, boxes=le90(from_xyxy(to_xyxy(s.boxes))), upright=np.full(len(s.boxes), upright)) for s in samples
    ]


def overlaps(samples, truth):
    return paired_iou(*(np.vstack([sample.boxes for sample in own]) for own in (samples, truth)))


@pytest.fixture(scope="module")
def ships(tmp_path_factory):
    return read_dataset(write_dataset(tmp_path_factory.mktemp("ships"), 4, 384))


def test_angles_are_recovered_from_hulls(ships):
    assert overlaps(as_hulls(ships), ships).mean() < 0.6
    assert overlaps(orient_labels(as_hulls(ships)), ships).mean() > 0.8


@pytest.mark.parametrize("name", ["ssdd", "hit_uav"])
def test_angles_are_recovered_in_real_images(shared, name):
    truth = read_dataset(shared / "data" / name / "train")[::10]
    assert (overlaps(orient_labels(as_hulls(truth)), truth) > 0.5).mean() > 0.92


def test_oriented_labels_along_the_axes_stay_as_they_are(ships):
    aligned = as_hulls(ships, upright=False)
    aligned[0].upright[0] = True
    result = overlaps(orient_labels(aligned), aligned)
    assert result[1:] == pytest.approx(1) and result[0] < 0.99


def test_hulls_that_are_flat_tiny_or_outside_the_image_give_finite_boxes(ships):
    boxes = np.array([[20, 20, 9, 0, 0], [5, 5, 0.4, 0.3, 0], [-900, 5000, 30, 20, 0], [99, 99, 1e6, 1e6, 0]], float)
    odd = replace(ships[0], boxes=boxes, names=("ship",) * 4, difficult=np.zeros(4, bool), upright=np.ones(4, bool))
    (result,) = orient_labels([odd])
    assert np.isfinite(result.boxes).all() and np.array_equal(result.boxes[:, :2], boxes[:, :2])


@pytest.mark.parametrize(("family", "tilted"), [(TINY.family, True), (DIFFUSIONDET, False)])
def test_only_an_oriented_model_is_taught_the_angles(ships, tmp_path, monkeypatch, family, tilted):
    taught = []

    def stop_at_the_batches(samples, *_):
        taught.extend(samples)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "Batches", stop_at_the_batches)
    with pytest.raises(KeyboardInterrupt):
        loop.train(as_hulls(ships), replace(TINY, family=family), Recipe(), tmp_path, device=torch.device("cpu"))
    assert (overlaps(taught, ships).mean() > 0.8) == tilted
