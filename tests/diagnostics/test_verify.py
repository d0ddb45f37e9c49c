"""`diffdet verify` passes sound bundles, and names the cause for damaged ones."""

import json

import numpy as np
import onnx
import pytest
from diffdet.data.drawing import write_picture
from diffdet.data.simulation import radar_scene
from diffdet.diagnostics import verify
from onnx import numpy_helper
from support import replace_file, write_dataset

ON_CPU = ["--backend", "onnxruntime,simulator", "--boxes", 60]
SIMULATED = ["--backend", "simulator", "--boxes", 60, "--steps", 1]


@pytest.fixture
def dataset(tmp_path):
    return write_dataset(tmp_path / "set", 2)


def test_a_sound_bundle_passes_in_every_precision(cli, calibrated, dataset, tmp_path):
    assert cli("verify", calibrated, "--dataset", dataset, "--json", tmp_path / "verify.json")[0] == 0
    report = json.loads((tmp_path / "verify.json").read_text())
    results = {(result["backend"], result["precision"]): result for result in report["results"]}
    assert all(result["accuracy"]["ap50"] > 90 for result in results.values())
    errors = [results[key]["tensors"]["backbone/p2"] for key in results if key[1] != "fp32"]
    assert len(errors) >= 3 and 1e-4 < min(errors) < 0.01 < max(errors)  # each really ran in its precision


@pytest.mark.parametrize(("graph", "file"), [("backbone", "int8"), ("head", "int8"), ("backbone", "int8-cpu")])
def test_a_wrong_scale_fails_and_its_graph_is_named(cli, calibrated_copy, dataset, graph, file):
    model = onnx.load(calibrated_copy / "calibrated" / f"{graph}.{file}.onnx")
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    activations = [n for n in model.graph.node if n.op_type == "QuantizeLinear" and n.input[0] not in weights]
    scale = weights[activations[3].input[1]]
    scale.CopyFrom(numpy_helper.from_array((numpy_helper.to_array(scale) * 100).astype("float32"), scale.name))
    replace_file(calibrated_copy / "calibrated" / "calibration.json", f"{graph}.{file}.onnx", model.SerializeToString())
    code, _, err = cli("verify", calibrated_copy, "--images", dataset / "images", "--precision", "int8", *ON_CPU)
    assert code == 1 and f"{'onnxruntime' if 'cpu' in file else 'simulator'} int8: the {graph} diverges first" in err


@pytest.mark.parametrize(
    ("blind", "strict", "code", "words"),
    [(False, [], 0, "too few objects"), (False, ["--strict"], 3, "too few"), (True, [], 1, "beyond the limit of 0.3")],
)
def test_verdicts_on_ap_and_their_exit_statuses(cli, dataset, monkeypatch, blind, strict, code, words):
    runs = []

    def detect_all_double(detector, sources, seed=0, **options):
        runs.append((detector.precision, seed))
        floor = float(blind and detector.precision == "fp16")
        return [found.above(floor) for found in detector(sources, seed=seed, **options)]

    monkeypatch.setattr(verify, "detect_all", detect_all_double)
    status, out, err = cli("verify", "--dataset", dataset, "--precision", "fp16", *SIMULATED, *strict)
    assert status == code and words in (err if code else out)
    assert runs == [(precision, seed) for precision in ("fp32", "fp16") for seed in range(3)]  # whatever the verdict


def test_another_models_head_fails(cli, bundle_copy):
    model = onnx.load(bundle_copy / "head.onnx")
    tensor = next(tensor for tensor in model.graph.initializer if "interaction.reduce.weight" in tensor.name)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor)[::-1], tensor.name))
    replace_file(bundle_copy / "manifest.json", "head.onnx", model.SerializeToString())
    code, _, err = cli("verify", bundle_copy)
    assert code == 1 and "the head diverges first" in err


def test_graphs_in_each_others_places_fail(cli, bundle_copy):
    backbone, head = ((bundle_copy / name).read_bytes() for name in ("backbone.onnx", "head.onnx"))
    replace_file(bundle_copy / "manifest.json", "backbone.onnx", head)
    replace_file(bundle_copy / "manifest.json", "head.onnx", backbone)
    code, _, err = cli("verify", bundle_copy)
    assert code and "the backbone graph" in err


def test_chance_is_measured_where_a_scene_has_data(cli, tmp_path, monkeypatch):
    scene = np.zeros((512, 3000, 3), np.uint8)
    scene[:, :384] = radar_scene(512, 384)[0]
    write_picture(tmp_path / "scenes" / "edge.png", scene)
    options = ["--images", tmp_path / "scenes", "--tile", 512, "--precision", "fp16"]
    assert cli("verify", *options, "--backend", "simulator")[0] == 0

    def blind_in_fp16(detector, sources, **options):
        return [found.above(float(detector.precision == "fp16")) for found in detector(sources, score=0, **options)]

    monkeypatch.setattr(verify, "detect_all", blind_in_fp16)
    code, out, err = cli("verify", *options, "--backend", "simulator")
    assert code == 1 and "change beyond chance" in err, out
