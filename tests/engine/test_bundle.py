"""Bundles of earlier formats, and manifests that were edited by hand."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from diffdet import Detections, Detector
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.selection import open_backend
from diffdet.engine.bundle import PROBE, Bundle
from diffdet.engine.checks import probe
from diffdet.errors import installed
from diffdet.geometry import iou
from support import assert_refused, assert_same, edit_manifest, needs

FORMATS = Path(__file__).parents[1] / "formats"
"""bundle-1 is a tiny model with random weights, exported and calibrated by commit 307073b, with its detections then."""


@pytest.fixture
def format_1(tmp_path):
    return Path(shutil.copytree(FORMATS / "bundle-1", tmp_path / "bundle"))


def recorded_detections(bundle, runtime):
    rows = np.load(FORMATS / "bundle-1-detections.npz")[runtime]
    return Detections(rows[:, :5], rows[:, 5], rows[:, 6].astype(int), Bundle.open(bundle).manifest.classes)


def test_format_1_gives_the_detections_that_it_gave(format_1):
    image = np.load(format_1 / "probe.npz")["image"][0]
    assert_same(
        Detector(format_1, "onnxruntime", "fp32")(image, boxes=40), recorded_detections(format_1, "onnxruntime fp32")
    )


def test_its_weights_still_load_in_torch(format_1):
    bundle = Bundle.open(format_1)
    backend = open_backend(bundle, "torch", "fp32")
    with backend.active():
        errors = probe.check(backend.graphs(probe.SHAPE), bundle.read(PROBE), "fp32", "format 1")
    assert "scores" in errors and max(errors.values()) < 0.01


@pytest.mark.parametrize("runtime", ["onnxruntime int8", "simulator fp16", "simulator int8"])
def test_its_calibration_still_serves(format_1, runtime):
    """Rounding differs between CPUs and reorders a random model's boxes, so the scores are compared as a whole."""
    found = Detector(format_1, *runtime.split())(np.load(format_1 / "probe.npz")["image"][0], boxes=40)
    expected, quantiles = recorded_detections(format_1, runtime), [0.25, 0.5, 0.75]
    assert len(found) == pytest.approx(len(expected), rel=0.2)
    np.testing.assert_allclose(np.quantile(found.scores, quantiles), np.quantile(expected.scores, quantiles), atol=0.03)


def test_its_int8_graphs_are_cut_and_compiled(cli, format_1):
    needs(installed("tensorrt_rtx"), "TensorRT-RTX")
    assert cli("build", format_1, "--precision", "int8")[0] == 0


def test_format_1_keeps_its_defaults_and_a_saved_count_of_boxes_is_obeyed(format_1):
    manifest = Bundle.open(format_1).manifest
    assert (manifest.score, manifest.cross_class_nms, manifest.fixed_boxes) == (0.3, None, False)
    rule = {**json.loads((format_1 / "manifest.json").read_text())["resize"], "tile": 64}
    edit_manifest(format_1, boxes=50, precisions={"onnxruntime": "fp32"}, resize=rule)  # as `report` saved them
    assert Detector(format_1).settings(tile=256).for_tile((256, 256)).boxes == 50


def test_a_manifest_is_read_as_it_was_written(bundle_copy):
    manifest = replace(Bundle.open(bundle_copy).manifest, score=0.7, cross_class_nms=None, fixed_boxes=True)
    manifest.write(bundle_copy)
    assert Bundle.open(bundle_copy).manifest == manifest and Detector(bundle_copy).settings().score == 0.7


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"classes": ["ship"]}, "names 1 classes, but the model has 4"),
        ({"classes": "ship"}, "'classes' must be a list"),
        ({"classes": [1, 2, 3, 4]}, "'classes'"),
        ({"steps": "3"}, "'steps'"),
        ({"boxes": 0}, "'boxes'"),
        ({"nms": None}, "'nms'"),
        ({"score": 50}, "'score'"),
        ({"clip": "edges"}, "'clip'"),
        ({"learnt_boxes": 1}, "'learnt_boxes'"),
        ({"state_shape": [4]}, "'state_shape' must be [8, 2]"),
        ({"resize": {"long_side": 0}}, "'resize'"),
        ({"resize": {"enlarge": "no"}}, "'resize'"),
        ({"resize": 640}, "damaged"),
        ({"precisions": ["int8"]}, "damaged"),
        ({"threshold": 0.5}, "threshold"),
        ({"format": 4}, "upgrade diffdet"),
    ],
)
def test_a_bad_edit_is_one_line(cli, bundle_copy, changes, cause):
    edit_manifest(bundle_copy, **changes)
    assert_refused(cli("bench", "--model", bundle_copy), cause)


def test_one_object_gets_one_class_only_if_the_model_says_so(bundle_copy):
    def classes_on_the_best_ship():
        found = Detector(bundle_copy)(radar_scene(128, 128)[0], score=0, boxes=400)
        return set(found.labels[iou(found.boxes[:1], found.boxes)[0] > 0.5])

    assert len(classes_on_the_best_ship()) == 1
    edit_manifest(bundle_copy, cross_class_nms=None)
    assert len(classes_on_the_best_ship()) > 1
