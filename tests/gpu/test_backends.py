"""Every GPU back end against ONNX Runtime."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from diffdet import Detector
from diffdet.data.labels import read_dataset
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.selection import runnable
from diffdet.engine.cuda import driver
from support import ap50, assert_same, write_dataset

pytestmark = pytest.mark.gpu
SCENES = [radar_scene(256, 384, seed)[0] for seed in range(3)]


@pytest.fixture(scope="module")
def reference():
    return Detector(backend="onnxruntime")


@pytest.fixture(scope="module", params=["torch", "tensorrt"])
def detectors(request):
    if "fp16" not in runnable()[request.param]:
        pytest.skip(f"the back end {request.param} cannot run here")
    with Detector(None, request.param, "fp32") as single, Detector(None, request.param, "fp16") as half:
        yield single, half


@pytest.mark.parametrize("options", [{}, {"steps": 3, "seed": 2}, {"steps": 3, "ensemble": "last", "boxes": 50}])
def test_replayed_frames(detectors, reference, options):
    """In FP32. Sampling is chaotic, so FP16 is held to its AP, below."""
    for scene in [*SCENES, SCENES[0][:250, :370]]:
        wanted = reference(scene, **options)
        assert_same(detectors[0](scene, **options), wanted, overlap=0.98, score=0.01)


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
        single, half = (ap50(detector, read_dataset(Path(folder))) for detector in detectors)
        print(f"\n{folder}, {detectors[0].backend}: AP50 {single:.2f} in FP32, {half:.2f} in FP16")
        assert single > 50 and half == pytest.approx(single, abs=0.3)


def test_cuda_arrays_are_read_in_place_beside_torch(detectors):
    import torch

    tensor = torch.from_numpy(SCENES[0]).cuda()
    for detector in detectors:
        assert_same(detector(tensor.flip(2), bands=(3, 2, 1)), detector(SCENES[0]))
        assert_same(detector(tensor[:200, 30:], tile=128), detector(SCENES[0][:200, 30:], tile=128))
    assert int(tensor.sum()) == SCENES[0].sum()


def test_captures_outlive_each_other_and_a_callers_products(detectors, reference):
    import torch

    detector, scenes = detectors[0], [radar_scene(128, 128 + 32 * number)[0] for number in range(12)]
    detector(scenes)
    with Detector(None, detector.backend, "fp32") as other:
        other(scenes[0])
    torch._C._cuda_clearCublasWorkspaces()  # as a caller's torch.compile does
    torch.cuda.empty_cache()
    for scene in scenes:
        assert_same(detector(scene), reference(scene), overlap=0.98, score=0.01)


def test_int8_and_every_other_precision_pass_verify_on_tensorrt(cli, calibrated_copy):
    if not runnable()["tensorrt"]:
        pytest.skip("needs TensorRT")
    code, out, err = cli("verify", calibrated_copy, "--backend", "tensorrt")
    print(out)
    assert code == 0, err


def test_torch_without_nvrtc(reference, monkeypatch):
    monkeypatch.setattr(driver, "why_no_kernels", lambda gpu: "NVRTC is hidden")
    assert_same(Detector(backend="torch", precision="fp32")(SCENES[0]), reference(SCENES[0]), overlap=0.98, score=0.01)


def test_training(cli, tmp_path):
    options = ["--init", "builtin", "--iterations", 3, "--workers", 2]
    code, _, err = cli("train", write_dataset(tmp_path / "data"), "--out", tmp_path / "run", *options)
    assert code == 0 and "training on cuda" in err
