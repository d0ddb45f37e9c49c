"""The rewrites that spare a GPU copies leave every value as it was."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from diffdet.data.simulation import radar_scene
from diffdet.engine.backends.onnxruntime import Session
from diffdet.engine.bundle import Bundle, BundleAtPrecision
from diffdet.engine.graphs.editing import add_weight, load, serialise
from diffdet.engine.graphs.layout import drop_output_transposes
from diffdet.engine.graphs.lowering import lower_head
from diffdet.engine.graphs.plan import STANDARD
from diffdet.engine.graphs.shortcuts import join_shortcuts

IMAGE = {"image": radar_scene(96, 128)[0][None], "size": np.float32([[96, 128]])}


@pytest.fixture(scope="module")
def graphs():
    return BundleAtPrecision(Bundle.open(), "fp32").graphs()


def test_maps_without_their_transposes_are_channels_first(graphs):
    backbone = load(graphs["backbone"])
    assert drop_output_transposes(backbone) == {"p2", "p3", "p4"}
    got = Session(serialise(backbone))(IMAGE)
    for name, wanted in Session(graphs["backbone"])(IMAGE).items():
        np.testing.assert_allclose(
            got[name].transpose(0, 2, 3, 1) if wanted.ndim == 4 else got[name], wanted, atol=1e-3
        )


@pytest.mark.parametrize(("real", "channels", "dropped"), [("float16", 16, 1), ("float16", 12, 0), ("float", 12, 1)])
def test_a_map_that_tensorrt_would_pad_keeps_its_transpose(real, channels, dropped):
    text = f"""<ir_version: 10, opset_import: ["" : 18]>
    maps ({real}[1, {channels}, 4, 4] x) => ({real}[1, 4, 4, {channels}] y) {{
        made = Relu(x)
        y = Transpose<perm = [0, 2, 3, 1]>(made)
    }}"""
    assert len(drop_output_transposes(ir.from_proto(onnx.parser.parse_model(text)))) == dropped


def test_pooling_by_sums_gives_the_stored_heads_results(graphs):
    (head,) = lower_head(load(graphs["head"]), STANDARD)
    assert sum(node.op_type == "ReduceSum" and node.outputs[0].name.endswith(".sum") for node in head.graph) == 1
    state, noise = np.random.default_rng(0).standard_normal((2, 1, 30, 8, 2), np.float32)
    step = {"state": state, "noise": noise, "coefficients": np.float32([999, 0.5, 0.5, 0.1])}
    inputs = {**IMAGE, **Session(graphs["backbone"])(IMAGE), **step}
    got = Session(serialise(head))(inputs)
    for name, wanted in Session(graphs["head"])(inputs).items():
        np.testing.assert_allclose(got[name], wanted, atol=2e-3)


@pytest.mark.parametrize(
    ("middle", "convolutions"),
    [("Conv<pads = [1, 1, 1, 1]>(x, w)", 2), ("Conv(x, w)", 3), ("GlobalAveragePool(x)", 2)],
    ids=["bottleneck", "unpadded", "pooled"],
)
def test_a_shortcut_is_joined_only_to_a_map_of_its_own_size(middle, convolutions):
    """On a 3 x 3 map the other two branches give one cell, which the sum broadcasts."""
    text = f"""<ir_version: 10, opset_import: ["" : 18]>
    block (float[1, 4, 3, 3] x, float w, float a, float b, float c, float d) => (float[1, 16, 3, 3] y) {{
        middle = {middle}
        narrow = Relu(middle)
        branch = Conv(narrow, a, b)
        shortcut = Conv(x, c, d)
        total = Add(branch, shortcut)
        y = Relu(total)
    }}"""
    model, rng = ir.from_proto(onnx.parser.parse_model(text)), np.random.default_rng(0)
    for shape in [(16,), (16, 4, 1, 1), (16,), (16, 4, 1, 1), (4, 4, 3, 3)]:
        weight = model.graph.inputs.pop()
        weight.replace_all_uses_with(add_weight(model.graph, weight.name, rng.standard_normal(shape, np.float32)))
    feed = {"x": rng.standard_normal((1, 4, 3, 3), np.float32)}
    wanted = Session(serialise(model))(feed)["y"]
    join_shortcuts(model)
    assert sum(node.op_type == "Conv" for node in model.graph) == convolutions
    np.testing.assert_allclose(Session(serialise(model))(feed)["y"], wanted, atol=1e-4)
