"""What `diffdet bench` reports, and that its peers compute the same. No test here checks a speed."""

import hashlib
import json

import pytest
import torch
from diffdet.benchmarks import machine, peer_timing, peers, timing
from diffdet.benchmarks.provenance import backend_threads
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.torch import TorchBackend
from diffdet.engine.bundle import BUILTIN, WEIGHTS
from diffdet.engine.postprocess import to_detections
from diffdet.engine.sampling import Job, Sampler
from diffdet.engine.settings import Settings
from diffdet.errors import installed
from diffdet.export.bundling import describe
from support import assert_refused, assert_same, needs, tiny_model


def test_table_and_json(cli, tmp_path):
    options = ["--backend", "onnxruntime", "--size=128x100", "--steps=2", "--boxes=20", "--batch=1,2", "--seconds=0"]
    code, out, _ = cli("bench", *options, "--json", tmp_path / "a.json")
    result = json.loads((tmp_path / "a.json").read_text())
    assert code == 0 and "128 x 100 as 128 x 128" in out and "p99" in out
    assert list(result["stages"])[1:] == ["resize", "backbone", "step 1", "step 2", "NMS"]
    assert list(result["images_per_second"]) == ["1", "2"] and result["machine"]["versions"]["onnxruntime"]
    assert (result["image_hw"], result["boxes"], result["frame"]["runs"]) == ([100, 128], 20, 3)
    provenance = result["provenance"]
    assert provenance["model_sha256"] == hashlib.sha256((BUILTIN / WEIGHTS).read_bytes()).hexdigest()
    assert provenance["command"].startswith("diffdet bench --backend onnxruntime") and provenance["threads"] >= 1

    code, out, _ = cli("compare", tmp_path / "a.json", tmp_path / "a.json")
    assert code == 0 and "(1.00x)" in out and "The recorded settings are the same." in out


def test_threads_are_asked_of_the_back_end(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4000")  # PyTorch has read it already, and OpenVINO stops at the cores
    assert backend_threads("torch") == torch.get_num_threads() and backend_threads("tensorrt") is None
    assert not installed("openvino") or 1 <= backend_threads("openvino") <= machine.usable_cores()
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert 1 <= backend_threads("onnxruntime") <= machine.describe()["cores"]


@pytest.mark.parametrize(
    "options",
    [["--size", "1x2x3"], ["--batch", "0"], ["--job", "reference", "--model", "a"], ["--model", "a", "--model", "b"]],
)
def test_impossible_options(cli, options):
    assert_refused(cli("bench", *options), options[0])


@pytest.mark.skipif(not installed("openvino"), reason="the extra openvino is not installed")
def test_the_fastest_peer_of_the_same_precision_is_named(cli, calibrated, tmp_path, monkeypatch):
    detections = []

    def measure_interleaved_double(calls, seconds):
        detections.extend(call() for call in calls)
        return [timing.Timing(median, median, median, 1) for median in (4, 1, 8, 6, 2)]

    monkeypatch.setattr(peer_timing, "measure_interleaved", measure_interleaved_double)
    monkeypatch.setenv("CXX", "no-such-compiler")
    options = ["--backend", "onnxruntime", "--size", 128, "--boxes", 20, "--steps", 2, "--seconds", 0]
    chosen = ["--peers", "--peer-precision", "fp32,int8"]
    code, out, _ = cli("bench", "--model", calibrated, *options, *chosen, "--json", tmp_path / "a.json")
    result = json.loads((tmp_path / "a.json").read_text())
    assert code == 0 and list(result["peers"]) == ["PyTorch eager", "OpenVINO", "OpenVINO, int8"]
    assert result["fastest_peer"] == "OpenVINO" and "1.50x our time; the fastest peer" in out
    assert list(result["other_backends"]) == ["diffdet --backend openvino"]
    assert "torch.compile was not timed: it needs a C++ compiler" in out
    assert_same(detections[3], detections[0], score=1e-3)


def test_jetson_clocks(tmp_path):
    assert machine.jetson(tmp_path) is None
    for name, text in {
        "etc/nv_tegra_release": "# R36\n",
        "sys/class/devfreq/17000000.gpu/cur_freq": "624750000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert machine.jetson(tmp_path)["clocks_mhz"] == {"17000000.gpu": 624.75}


@pytest.mark.parametrize("style", peer_timing.STYLES)
@pytest.mark.parametrize(("family", "steps"), [("rediffdet-baseline", 1), ("diffusiondet", 2)])
def test_peers_give_our_detections(monkeypatch, family, steps, style):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model, image = tiny_model(family=family, stages=3), radar_scene(128, 256)[0]
    settings, ours = Settings(describe(model), steps, 30), TorchBackend(model)
    wanted = to_detections(Sampler(ours).start(Job([image], settings)).wait()[0], image.shape, settings)
    assert_same(peers.TorchPeer(model, style, settings)(image), wanted, score=1e-4)


def test_plan_writes_both_frames_and_times_nothing(cli, tmp_path):
    needs(installed("tensorrt_rtx"), "TensorRT-RTX")
    code, out, _ = cli("bench", "--plan", "--size", "320x256", "--json", tmp_path / "plan.json")
    written = json.loads((tmp_path / "plan.json").read_text())
    assert code == 0 and "not a time" in out and (written["precision"], written["canvas_hw"]) == ("fp16", [256, 320])
    assert all(written["plan"][name]["gigabytes"] > 0.01 for name in ("diffdet", "standard operators"))
    assert_refused(cli("bench", "--plan", "--peers"), "times nothing")
