from dataclasses import replace

import numpy as np
import pytest
from diffdet.data.labels import read_dataset
from diffdet.data.levels import ReadOptions
from diffdet.training.appearance import ThermalSample, is_grey, recolour
from diffdet.training.batches import Batches
from diffdet.training.presets import Recipe
from diffdet.training.tiles import cut_scenes
from support import TINY, write_dataset


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return read_dataset(write_dataset(tmp_path_factory.mktemp("scene"), 1, 256))[0]


def palettes(sample):
    batches = Batches([sample], TINY, Recipe(crop=64))
    middles = [batches.view(number)[0][24:41, 24:41] for number in range(60)]
    return {"colour" if not is_grey(own) else "bright" if own.min() > 200 else "dark" for own in middles}


def test_only_thermal_images_change_their_palette(scene, tmp_path):
    sea = replace(scene, boxes=scene.boxes[:0], names=(), difficult=scene.difficult[:0], upright=scene.upright[:0])
    assert palettes(sea) == {"dark"}
    tile = next(cut_scenes([ThermalSample(**vars(sea))], TINY, tmp_path, 200, 50, ReadOptions()))
    assert palettes(tile) == {"dark", "bright", "colour"}


def test_recolouring_changes_hues_and_leaves_grey_nearly_grey():
    rng = np.random.default_rng(0)
    results = np.array([recolour(np.array([[[200, 40, 40], [100, 100, 100]]], np.uint8), rng)[0] for _ in range(100)])
    assert set(results[:, 0].argmax(1)) == {0, 1, 2} and np.abs(results[:, 1] - 100.0).max() < 10


@pytest.mark.parametrize(("zoom", "low", "high"), [(1, 1.2, 1.43), (3, 2, 3)])
def test_zoom_limits_the_enlargement(scene, zoom, low, high):
    small = replace(scene, boxes=np.tile([128.0, 128, 20, 10, 0], (len(scene.boxes), 1)))
    batches = Batches([small], TINY, Recipe(crop=128, zoom=zoom))
    scale = TINY.resize.factor((256, 256))
    assert low < max(batches.view(number)[1][:, 2].max(initial=0) for number in range(200)) / (20 * scale) <= high
