"""A tiny Sparse R-CNN through every command. tests/parity holds the full one to upstream's recording."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffdet import Detector, DiffdetError
from diffdet.data.simulation import radar_scene
from diffdet.engine.bundle import Bundle
from diffdet.errors import installed
from diffdet.models.inference import prepare
from packaged import as_detections, run_package
from support import assert_refused, assert_same, edit_manifest, needs, write_dataset
from tiny_sparse_rcnn import PROPOSALS, export_tiny_sparse_rcnn, tiny_sparse_rcnn

pytestmark = pytest.mark.xdist_group("sparse_rcnn")
SCENE = radar_scene(128, 160)[0]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return export_tiny_sparse_rcnn(tmp_path_factory.mktemp("sparse") / "bundle")


@pytest.fixture(scope="module")
def wanted(bundle):
    return Detector(bundle, "torch", "fp32")(SCENE, score=0)


def test_size_deltas_are_limited_both_ways():
    box, deltas = torch.tensor([50.0, 60, 10, 20, 0]), torch.tensor([1.0, -2, 9, -9])
    refined = tiny_sparse_rcnn().apply_deltas(0, box, deltas, None)
    np.testing.assert_allclose(refined, [55, 40, 10 * 62.5, 20 / 62.5, 0], rtol=1e-5)


def test_the_proposals_stay_in_fp32_when_the_network_is_in_fp16():
    model = prepare(tiny_sparse_rcnn(), "cpu", "fp16")
    assert torch.equal(model.proposal_boxes, tiny_sparse_rcnn().proposal_boxes)
    assert model.first_queries(torch.zeros(2, PROPOSALS, 5)).dtype == torch.float16


def test_there_is_no_noise_nms_or_clipping(bundle, wanted):
    assert len(wanted) == PROPOSALS and (np.diff(wanted.scores) <= 0).all()
    assert (wanted.boxes[:, :2] - wanted.boxes[:, 3:4] / 2).min() < 0
    detector = Detector(bundle, "torch", "fp32")
    np.testing.assert_array_equal(detector(SCENE, score=0, seed=5).boxes, wanted.boxes)
    assert len(detector(SCENE, score=0, nms=0.1)) < PROPOSALS


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_batch_on_each_back_end(bundle, wanted, backend):
    needs(installed(backend), backend)
    results = list(Detector(bundle, backend, "fp32").stream([SCENE[::-1].copy(), SCENE], batch=2, score=0))
    assert_same(results[1][1], wanted)


def test_a_scene_keeps_the_same_boxes_in_every_tile(bundle):
    assert len(Detector(bundle)(radar_scene(300, 300)[0], tile=192, score=0)) > PROPOSALS


@pytest.mark.parametrize("form", [[], ["--cpu"]], ids=["standard", "cpu"])
def test_the_one_file_detector(cli, bundle, wanted, tmp_path, form):
    assert cli("package", bundle, "--size", "160x128", "--score", 0, "--out", tmp_path / "out", *form)[0] == 0
    (rows,) = run_package((tmp_path / "out/model.onnx").read_bytes(), [SCENE])
    assert rows.shape == (PROPOSALS, 6)
    assert_same(as_detections(rows, Bundle.open(bundle).manifest), wanted)


def test_the_commands_that_measure_and_calibrate(cli, bundle, tmp_path):
    bundle, data = shutil.copytree(bundle, tmp_path / "bundle"), write_dataset(tmp_path / "data", 8, 128)
    assert cli("eval", data, "--model", bundle)[0] == 0
    assert cli("bench", "--model", bundle, "--size", 128, "--seconds", 0, "--json", tmp_path / "bench.json")[0] == 0
    assert json.loads((tmp_path / "bench.json").read_text())["boxes"] == PROPOSALS
    assert cli("calibrate", bundle, "--images", data / "images", "--tolerance", 100)[0] == 0
    assert len(Detector(bundle, "onnxruntime", "int8")(SCENE, score=0)) == PROPOSALS


def test_other_boxes_and_steps_are_refused_with_the_reason(cli, bundle, tmp_path):
    images = write_dataset(tmp_path / "data", 1, 64) / "images"
    commands = [
        ["detect", images, "--model", bundle],
        ["eval", images.parent, "--model", bundle],
        ["bench", "--model", bundle],
        ["package", bundle, "--size", 128, "--out", tmp_path / "out"],
    ]
    for command in commands:
        assert_refused(cli(*command, "--boxes", 300), f"{PROPOSALS} boxes are learnt")
        assert_refused(cli(*command, "--steps", 2), "one pass over learnt boxes")
    assert_refused(cli("build", bundle, "--max-boxes", 300), f"{PROPOSALS} boxes are learnt")
    with pytest.raises(DiffdetError, match="learnt; leave out noise"):
        Detector(bundle)(SCENE, noise=np.zeros((PROPOSALS, 4)))


def test_the_manifest_cannot_be_edited_to_other_boxes(bundle, tmp_path):
    edit_manifest(shutil.copytree(bundle, tmp_path / "bundle"), boxes=64)
    with pytest.raises(DiffdetError, match=f"'boxes' must be {PROPOSALS}"):
        Bundle.open(tmp_path / "bundle")
