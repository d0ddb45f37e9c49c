"""`diffdet calibrate`: the INT8 graphs that it writes, the faults that it cures, and what it leaves untouched."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from diffdet import Detector, DiffdetError
from diffdet.calibration.observer import Observer
from diffdet.data.drawing import write_picture
from diffdet.data.simulation import radar_scene
from diffdet.engine.bundle import GRAPHS, Bundle, BundleAtPrecision
from diffdet.engine.graphs.editing import load
from diffdet.engine.graphs.lowering import at_precision
from diffdet.geometry import iou
from onnx import TensorProto, numpy_helper
from support import assert_refused, peak_mb, replace_file, write_dataset

SCENE, SHIPS = radar_scene(256, 256, 99)
CHANNELS = 128  # inside the block that `stretch` changes


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("set"), 8, 128) / "images"


def finds_the_ships(*arguments):
    found = Detector(*arguments)(SCENE)
    return len(found) == len(SHIPS) and iou(SHIPS, found.boxes).max(1).min() > 0.5


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def stretch(bundle, factors):
    """Scale the channels between the two convolutions of one block, and undo that after. FP32 is unchanged."""
    model = ir.to_proto(load((bundle / "backbone.onnx").read_bytes()))
    scales = {
        "conv1.weight": factors[:, None, None, None],
        "conv1.bias": factors,
        "conv2.weight": 1 / factors[:, None, None],
    }
    for tensor in model.graph.initializer:
        scale = scales.get(tensor.name.partition("layer2.1.")[2])
        if scale is not None:
            tensor.CopyFrom(numpy_helper.from_array(np.float32(numpy_helper.to_array(tensor) * scale), tensor.name))
    replace_file(bundle / "manifest.json", "backbone.onnx", model.SerializeToString())


@pytest.mark.parametrize("backend", ["onnxruntime", "simulator"])
def test_int8_finds_ships_that_it_was_not_calibrated_on(calibrated, backend):
    assert finds_the_ships(calibrated, backend, "int8")
    assert BundleAtPrecision(Bundle.open(calibrated), "int8").calibration.int8_share > 0.8


def test_the_default_tolerance_is_met_with_most_of_the_model_in_int8(cli, bundle_copy, images, tmp_path):
    assert cli("calibrate", bundle_copy, "--images", images, "--json", tmp_path / "c.json")[0] == 0
    result = json.loads((tmp_path / "c.json").read_text())
    assert result["loss"] <= 1 and result["int8_share"] > 0.8
    assert all(finds_the_ships(bundle_copy, backend, "int8") for backend in ("onnxruntime", "simulator"))


@pytest.mark.parametrize("graph", GRAPHS)
def test_tensorrts_graphs_are_symmetric_per_channel_and_spare_geometry(calibrated, graph):
    model = ir.to_proto(at_precision(BundleAtPrecision(Bundle.open(calibrated), "int8").graphs(), "int8", {})[graph])
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    producers = {name: node for node in model.graph.node for name in node.output}
    quantisers = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    for node in quantisers:
        scale, zero = (weights[name] for name in node.input[1:])
        assert zero.dtype == np.int8 and not zero.any() and scale.dtype == np.float16 and scale.min() > 0
        assert (scale.size >= 16) == (node.input[0] in weights)
    dequantised = {name for name, node in producers.items() if node.op_type == "DequantizeLinear"}
    readers = [node for node in model.graph.node if dequantised.intersection(node.input)]
    assert {node.op_type for node in readers} <= {"Conv", "Gemm", "MatMul", "Add"} and len(quantisers) > 10
    sums = [node for node in readers if node.op_type == "Add"]
    assert len(sums) == (8 if graph == "backbone" else 0)  # six residual blocks and the pyramid's two merges
    for node in sums:
        assert sorted(producers[name].op_type for name in node.input) == ["Conv", "DequantizeLinear"]
    assert not dequantised & {output.name for output in model.graph.output}


def test_a_cpu_runs_integer_kernels_that_cannot_saturate(calibrated, tmp_path):
    variant, results = BundleAtPrecision(Bundle.open(calibrated), "int8"), []
    for graph in GRAPHS:
        weights = onnx.load_from_string(variant.graph(graph, cpu=True)).graph.initializer
        int8_weights = [numpy_helper.to_array(tensor) for tensor in weights if tensor.data_type == TensorProto.INT8]
        assert max(abs(array.astype(int)).max() for array in int8_weights) == 64
    for exact in "01":  # with 1, ONNX Runtime uses its slower kernels that add up in 32 bits
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
        options.add_session_config_entry("session.x64quantprecision", exact)
        session = onnxruntime.InferenceSession(variant.graph("backbone", cpu=True), options)
        results.append(session.run(["p2"], {"image": 255 - SCENE[None], "size": np.float32([[256, 256]])})[0])
        kinds = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
        assert kinds.count("QLinearConv") > 20
    np.testing.assert_array_equal(*results)


def test_a_planted_overflow_raises_and_calibration_cures_it(cli, bundle_copy, images):
    stretch(bundle_copy, np.full(CHANNELS, 2.0**17))
    assert finds_the_ships(bundle_copy, "onnxruntime", "fp32")
    with pytest.raises(DiffdetError, match=r"FP16.*diffdet calibrate"):
        Detector(bundle_copy, "simulator", "fp16")(SCENE)
    assert cli("verify", bundle_copy, "--images", images, "--backend", "simulator")[0] == 1
    code, out, _ = cli("calibrate", bundle_copy, "--images", images)
    assert code == 0 and "could overflow" in out and "backbone/layer2.1" in out
    assert all(finds_the_ships(bundle_copy, "simulator", precision) for precision in ("fp16", "int8"))


def test_a_block_that_int8_would_ruin_is_kept_in_floating_point(cli, bundle_copy, images, tmp_path):
    stretch(bundle_copy, 2.0 ** np.repeat([8, -6], [8, CHANNELS - 8]))
    assert cli("calibrate", bundle_copy, "--images", images, "--tolerance", 0, "--json", tmp_path / "c.json")[0] == 0
    result = json.loads((tmp_path / "c.json").read_text())
    assert result["kept"][0] == "backbone/layer2.1" and 0.5 < result["int8_share"] < 0.96
    assert finds_the_ships(bundle_copy, "onnxruntime", "int8")


def test_the_head_is_watched_over_all_timesteps(cli, images, monkeypatch):
    timesteps, head = set(), Observer.head

    def recording_head(self, features, state, noise, coefficients, final):
        timesteps.add(int(coefficients[0]))
        return head(self, features, state, noise, coefficients, final)

    monkeypatch.setattr(Observer, "head", recording_head)
    assert cli("calibrate", "--images", images, "--tolerance", 100)[0] == 0
    assert max(timesteps) == 999 and min(timesteps) < 150 and len(timesteps) > 12
    assert Detector(backend="onnxruntime", precision="int8").precision == "int8"  # from the user's cache


@pytest.mark.parametrize(("real", "blank", "cause"), [(0, 0, "no images"), (3, 0, "too few"), (2, 9, "are blank")])
def test_unfit_images_leave_the_bundle_as_it_was(cli, calibrated_copy, tmp_path, real, blank, cause):
    folder = tmp_path / "images"
    folder.mkdir()
    for number in range(real + blank):
        write_picture(folder / f"{number}.png", SCENE[:64, :64] * (number < real))
    before = contents(calibrated_copy)
    assert_refused(cli("calibrate", calibrated_copy, "--images", folder), cause)
    assert contents(calibrated_copy) == before


def test_an_interruption_even_at_the_last_moment_leaves_the_bundle_as_it_was(cli, calibrated_copy, images, monkeypatch):
    def interrupted(self, target):
        if target.name == "calibrated":
            raise KeyboardInterrupt
        return replace(self, target)

    before, replace = contents(calibrated_copy), Path.replace
    monkeypatch.setattr(Path, "replace", interrupted)
    assert cli("calibrate", calibrated_copy, "--images", images, "--tolerance", 100) == (
        130,
        "",
        "diffdet: interrupted\n",
    )
    assert contents(calibrated_copy) == before


def test_a_users_folder_of_the_same_name_is_not_replaced(cli, bundle_copy, images):
    shutil.copytree(images, bundle_copy / "calibrated")
    assert_refused(cli("calibrate", bundle_copy, "--images", images), "is in the way")


def test_another_models_calibration_is_refused(calibrated_copy):
    stretch(calibrated_copy, np.full(CHANNELS, 2.0))
    with pytest.raises(DiffdetError, match="made for other graphs"):
        Detector(calibrated_copy, "onnxruntime", "int8")


@pytest.mark.slow
def test_1000_images_take_no_more_memory_than_100(tmp_path):
    peaks = [peak_mb("calibrate", "--images", write_dataset(tmp_path / str(n), n) / "images") for n in (100, 1000)]
    print(peaks)
    assert peaks[1] < 1.05 * peaks[0]
