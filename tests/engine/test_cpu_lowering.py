"""The graphs as a CPU runs them, against the stored ones."""

import numpy as np
import onnx.parser
import pytest
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.onnxruntime import OnnxRuntimeBackend, Session
from diffdet.engine.bundle import Bundle, BundleAtPrecision
from diffdet.engine.graphs import cpu
from diffdet.engine.graphs.editing import load, parse, serialise, sort_and_prune
from diffdet.engine.graphs.winograd import use_winograd
from diffdet.geometry.diffusion import ddim_coefficients
from onnx import numpy_helper


def convolution(last, attributes="pads = [1, 1, 1, 1]"):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[batch, 128, h, w] x) => (float[batch, 136, ?, ?] y) {{
            sums = Conv<{attributes}>(x, filters, bias)
            y = {last}(sums)
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"filters": (136, 128, 3, 3), "bias": (136,)}.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
    return model.SerializeToString()


@pytest.mark.parametrize(("last", "scanned"), [("Relu", True), ("Neg", True), ("Relu", False)])
def test_winograd_gives_the_convolution_at_any_size(last, scanned):
    content = convolution(last)
    model = load(content)
    use_winograd(model, scanned)
    sort_and_prune(model)
    assert not any(node.op_type == "Conv" for node in model.graph)
    direct, fast = Session(content), Session(serialise(model))
    for batch, height, width in [(1, 1, 1), (1, 8, 4), (2, 7, 10), (3, 25, 38)]:  # the last pads a second chunk
        inputs = {"x": np.random.default_rng(1).standard_normal((batch, 128, height, width), np.float32)}
        np.testing.assert_allclose(fast(inputs)["y"], direct(inputs)["y"], atol=1e-3)  # of values up to 150


@pytest.mark.parametrize(
    "attributes", ["pads = [1, 1, 1, 1], strides = [2, 2]", "pads = [1, 1, 1, 1], dilations = [2, 2]", "group = 1"]
)
def test_winograd_leaves_other_convolutions(attributes):
    model = load(convolution("Relu", attributes))
    use_winograd(model)
    assert [node.op_type for node in model.graph] == ["Conv", "Relu"]


@pytest.fixture(scope="module")
def graphs():
    stored = BundleAtPrecision(Bundle.open(), "fp32").graphs()
    return stored, cpu.for_cpu(stored)


@pytest.fixture(scope="module")
def backends(graphs):
    return [OnnxRuntimeBackend.of(variant) for variant in graphs]


def encode(backend, seed=0):
    images = np.stack([radar_scene(96, 160, seed + index)[0] for index in range(2)])
    size = np.array([[96, 160], [90, 131]], np.float32)
    return {**backend.backbone(images, size), "size": size}


def step(backend, features, boxes):
    state, noise = np.random.default_rng(0).standard_normal((2, 2, boxes, 8, 2), np.float32)
    return backend.head(features, state, noise, ddim_coefficients(2)[0], False)


def test_the_head_has_no_tensor_of_every_pair_of_boxes_and_splits_no_dynamic_weights(graphs):
    stored, lowered = ({node.op_type for node in parse(variant["head"]).graph} for variant in graphs)
    assert "Softmax" in stored - lowered
    gemms = [node for node in parse(graphs[1]["head"]).graph if node.op_type == "Gemm"]
    assert sum(len(node.inputs) == 2 for node in gemms) == 2  # their bias is added in the Scan


@pytest.mark.parametrize("boxes", [1, 17, 128, 301])
def test_a_step_is_the_stored_heads_for_any_number_of_boxes(backends, boxes):
    stored, lowered = backends
    features = encode(stored)  # its maps lie in no table
    wanted, actual = step(stored, features, boxes), step(lowered, features, boxes)
    np.testing.assert_allclose(actual.boxes, wanted.boxes, atol=5e-3)
    np.testing.assert_allclose(actual.scores, wanted.scores, atol=1e-4)


def test_the_maps_lie_in_a_table_that_the_next_image_leaves_alone(backends):
    stored, lowered = backends
    features = encode(lowered)
    before = step(lowered, features, 20)
    assert features["p2"].base is features["p4"].base is not None
    encode(lowered, seed=5)
    for name, wanted in encode(stored).items():
        np.testing.assert_allclose(features[name], wanted, atol=2e-3)
    np.testing.assert_array_equal(step(lowered, features, 20).scores, before.scores)


def test_the_int8_graphs_give_what_the_stored_ones_do(calibrated):
    stored = BundleAtPrecision(Bundle.open(calibrated), "int8").graphs(cpu=True)
    lowered = cpu.for_cpu(stored)
    assert any(node.op_type == "SpaceToDepth" for node in parse(lowered["backbone"]).graph)
    plain, fast = OnnxRuntimeBackend.of(stored), OnnxRuntimeBackend.of(lowered)
    features = encode(plain)
    np.testing.assert_array_equal(encode(fast)["p2"], features["p2"])
    # A value that rounds the other way moves by a whole step of its scale.
    np.testing.assert_allclose(step(fast, features, 30).scores, step(plain, features, 30).scores, atol=0.02)


def test_a_new_lowering_does_not_read_the_old_ones_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cpu, "_lowered", lambda name, graph: b"first")  # test doubles
    assert cpu.for_cpu({"head": b"graph"}, keep=True) == {"head": b"first"}
    monkeypatch.setattr(cpu, "_lowered", lambda name, graph: b"second")
    assert cpu.for_cpu({"head": b"graph"}, keep=True) == {"head": b"first"}
    monkeypatch.setattr(cpu, "_VERSION", -1)
    assert cpu.for_cpu({"head": b"graph"}, keep=True) == {"head": b"second"}
