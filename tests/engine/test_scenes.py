"""Whole scenes through the detector and the commands."""

import json

import numpy as np
import pytest
from diffdet import Detector, DiffdetError, Scene
from diffdet.benchmarks.sweeping import sweep
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.onnxruntime import OnnxRuntimeBackend
from diffdet.engine.tiling import representative_tile
from diffdet.geometry import iou
from support import assert_same, peak_mb, write_dataset, write_geotiff

SCENE, SHIPS = radar_scene(256, 1536)


@pytest.fixture(scope="module")
def detector():
    return Detector(backend="onnxruntime")


@pytest.mark.parametrize("tile", [None, 256])
def test_each_ship_of_a_scene_is_found_once(detector, tile):
    found = detector(SCENE, tile=tile)
    assert found.names.count("ship") == len(SHIPS) and iou(SHIPS, found.boxes).max(1).min() > 0.5
    assert (np.diff(found.scores) <= 0).all()


def test_a_larger_tile_or_image_gets_more_boxes(detector):
    settings = detector.settings()
    assert settings.tiling((5000, 5000)).tile == 640
    shapes = (256, 256), (512, 640), (800, 800), (1024, 1024), (4096, 4096)
    assert [settings.for_tile(shape).boxes / settings.boxes for shape in shapes] == [1, 1, 2, 3, 3]
    assert detector.settings(tile=1024, boxes=50).for_tile((1024, 1024)).boxes == 50


def test_batches_steps_and_sweeps_tile_alike(detector):
    scene, options = SCENE[:128, :400], {"tile": 128, "steps": 2, "boxes": 40}
    expected, shares = detector(scene, **options), []
    for _, found in detector.stream([scene, scene], batch=3, advance=shares.append, **options):
        assert_same(found, expected)
    assert len(shares) == 8 and sum(shares) == pytest.approx(2)
    assert_same(list(detector.steps(scene, **options))[1], expected)
    assert_same(sweep(detector, scene, [detector.settings(**options)])[0], expected)


def test_blank_tiles_are_not_run(detector, monkeypatch):
    scene, options = np.zeros((128, 1000, 3), np.uint8), {"tile": 128, "steps": 2, "boxes": 40, "score": 0}
    assert len(detector(scene, **options)) == 0
    scene[:, :90], scene[127, 999] = SCENE[:128, :90], 1
    runs, backbone = [], OnnxRuntimeBackend.backbone

    def counting_backbone(self, image, size):
        runs.append(1)
        return backbone(self, image, size)

    monkeypatch.setattr(OnnxRuntimeBackend, "backbone", counting_backbone)
    expected = detector(scene, **options)
    assert len(expected) and len(runs) == 2
    assert_same(list(detector.steps(scene, **options))[1], expected)
    assert_same(sweep(detector, scene, [detector.settings(**options)])[0], expected)
    assert len(runs) == 6


def test_a_scene_that_fails_midway_spoils_no_other(detector):
    class FailingScene(Scene):
        shape = SCENE.shape

        def __getitem__(self, window):
            if window[1].start > 300:
                raise DiffdetError("damaged")
            return SCENE[window]

    (_, failure), (_, found) = detector.stream([FailingScene(), SCENE[:, :256]], tile=256, boxes=40)
    assert str(failure) == "damaged"
    assert_same(found, detector(SCENE[:, :256], boxes=40))


def test_memory_does_not_grow_with_the_tiles(tmp_path):
    # A double of the model, which finds nothing at once, leaves the reading, batching and merging to be measured.
    double = "from diffdet.engine.sampling import *; Sampler.start = lambda *_: Finished([np.zeros((0, 7), 'f')])"

    Detector(backend="onnxruntime")  # or the first run alone would lower the graphs, and keep them in the cache

    def peak(height):
        samples = np.broadcast_to(np.arange(5500, dtype=np.uint16)[:, None], (height, 5500, 1))
        return peak_mb("detect", write_geotiff(tmp_path / "a.tif", samples, tiled=True, compress="zstd"), first=double)

    assert peak(20_000) < peak(4000) + 40 < 500


def test_eval_takes_whole_scenes(cli, tmp_path):
    assert cli("eval", write_dataset(tmp_path / "set", 1, 512), "--tile", 256, "--json", tmp_path / "ap.json")[0] == 0
    assert json.loads((tmp_path / "ap.json").read_text())["ap50"] > 90


def test_an_image_that_is_not_finite_spoils_no_other(detector, monkeypatch):
    backbone = OnnxRuntimeBackend.backbone

    def overflow_on_white(self, image, size):
        maps = backbone(self, image, size)
        spoilt = (image[:, 0, 0] == 255).all(1)[:, None, None, None]
        return {**maps, "p2": np.where(spoilt, np.float32(np.nan), maps["p2"])}

    monkeypatch.setattr(OnnxRuntimeBackend, "backbone", overflow_on_white)
    good, bad = SCENE[:128, :128], SCENE[:128, :400].copy()
    bad[0, 0] = 255
    (_, before), (_, failure), (_, after) = detector.stream([good, bad, good], tile=128, batch=3, score=0.1)
    assert isinstance(failure, DiffdetError) and "not finite" in str(failure)
    assert_same(after, before)


def test_what_a_source_gave_before_it_failed_is_not_lost(detector):
    def cut_short():
        yield from [SCENE[:128, :128]] * 3
        raise DiffdetError("cut short")

    results = []
    with pytest.raises(DiffdetError, match="cut short"):
        results.extend(detector.stream(cut_short(), batch=2))
    assert len(results) == 3


def test_the_representative_tile_is_not_blank(detector):
    scene = np.zeros((128, 1000, 3), np.uint8)
    scene[:, :20] = SCENE[:128, :20]
    tile = representative_tile(scene, detector.settings(tile=128))
    assert tile.window[1].start == 0 and not tile.is_blank
