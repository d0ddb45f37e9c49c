"""Every GPU back end against ONNX Runtime."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from diffdet import Detector
from diffdet.benchmarks.accuracy import evaluate
from diffdet.data.labels import read_dataset
from diffdet.data.simulation import radar_scene
from diffdet.errors import installed
from diffdet.plugins import native
from support import assert_same, write_dataset

pytestmark = pytest.mark.gpu
SCENES = [radar_scene(256, 384, seed)[0] for seed in range(3)]


@pytest.fixture(scope="module")
def reference():
    return Detector(backend="onnxruntime")


@pytest.fixture(scope="module", params=["torch", "tensorrt"])
def detectors(request):
    if request.param == "tensorrt" and not (
        installed("pycuda") and (installed("tensorrt") or installed("tensorrt_rtx"))
    ):
        pytest.skip("needs TensorRT and pycuda")
    with Detector(None, request.param, "fp32") as single, Detector(None, request.param, "fp16") as half:
        yield single, half


@pytest.mark.parametrize("options", [{}, {"steps": 3, "seed": 2}, {"steps": 3, "ensemble": "last", "boxes": 50}])
def test_replayed_frames(detectors, reference, options):
    for scene in [*SCENES, SCENES[0][:250, :370]]:
        wanted = reference(scene, **options)
        assert_same(detectors[0](scene, **options), wanted, overlap=0.98, score=0.01)
        assert_same(detectors[1](scene, **options), wanted, overlap=0.7, score=0.1)


def test_lists_steps_and_threads(detectors):
    detector = detectors[0]
    with ThreadPoolExecutor(3) as pool:
        threaded = list(pool.map(lambda scene: detector(scene, steps=2), SCENES))
    for scene, listed, wanted in zip(SCENES, detector(SCENES, steps=2), threaded, strict=True):
        assert_same(listed, wanted)
        assert_same(list(detector.steps(scene, steps=2))[-1], wanted)


def test_fp16_keeps_its_accuracy(detectors, tmp_path):
    """On the labelled folders in DIFFDET_CHECK_DATA, separated as in PATH, or on simulated scenes."""
    folders = os.environ.get("DIFFDET_CHECK_DATA") or str(write_dataset(tmp_path, count=40))
    for folder in folders.split(os.pathsep):
        single, half = (evaluate(detector, read_dataset(Path(folder))).ap50 for detector in detectors)
        print(f"\n{folder}, {detectors[0].backend}: AP50 {single:.2f} in FP32, {half:.2f} in FP16")
        assert single > 50 and half == pytest.approx(single, abs=0.3)


def test_torch_without_the_native_library(reference, monkeypatch):
    monkeypatch.setattr(native, "is_built", lambda: False)
    assert_same(Detector(backend="torch", precision="fp32")(SCENES[0]), reference(SCENES[0]), overlap=0.98, score=0.01)


def test_training(cli, tmp_path):
    options = ["--init", "builtin", "--iterations", 3, "--workers", 2]
    code, _, err = cli("train", write_dataset(tmp_path / "data"), "--out", tmp_path / "run", *options)
    assert code == 0 and "training on cuda" in err
