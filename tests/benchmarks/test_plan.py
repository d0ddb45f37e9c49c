"""A frame's launches and bytes, from a real TensorRT-RTX."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from diffdet import DiffdetError
from diffdet.benchmarks.plan import plan_frames
from diffdet.engine.backends.interface import Shape
from diffdet.engine.backends.tensorrt import inspection
from diffdet.engine.bundle import Bundle
from diffdet.engine.graphs.editing import add_weight
from diffdet.engine.settings import Settings
from diffdet.errors import installed
from support import needs

IMAGE, BOXES, STEPS = (256, 320), 100, 3


@pytest.fixture(scope="module", autouse=True)
def with_rtx():
    needs(installed("tensorrt_rtx"), "TensorRT-RTX")


@pytest.fixture(scope="module")
def plans(with_rtx):
    bundle = Bundle.open()
    return plan_frames(bundle, "fp16", Settings.of(bundle.manifest, {"steps": STEPS, "boxes": BOXES}), IMAGE)


def part(plans, frame, name):
    (named,) = (entry for entry in plans.frames[frame].parts if entry.name == name)
    return named


def launches_of(text, **weights):
    model = ir.from_proto(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 19]> {text}'))
    inputs = {value.name: value for value in model.graph.inputs}
    for name, array in weights.items():
        model.graph.inputs.remove(inputs[name])
        inputs[name].replace_all_uses_with(add_weight(model.graph, name, array))
    return inspection.inspect(model, Shape(2, 32, 32, 50)).launches


def test_a_launch_costs_the_bytes_of_its_inputs_and_outputs():
    (launch,) = launches_of(
        """sum (float16[batch, boxes, 8] a, float16[batch, boxes, 1] b) => (float[batch, boxes, 8] c) {
            total = Add(a, b)
            c = Cast<to = 1>(total)
        }"""
    )
    assert (launch.read, launch.written) == (2 * 2 * 50 * (8 + 1), 4 * 2 * 50 * 8)


def test_the_json_adds_up_with_the_head_counted_once_for_each_step(plans):
    written = json.loads(json.dumps(plans.to_json()))["plan"]
    for name in ("diffdet", "diffdet, unfused", "standard operators"):
        parts = written[name]["parts"]
        assert [entry["name"] for entry in parts if entry["runs"] != STEPS] == ["resize", "backbone", "NMS"]
        assert written[name]["launches"] == sum(entry["runs"] * entry["launches"] for entry in parts) > 50
        assert written[name]["gigabytes"] == sum(entry["runs"] * entry["bytes"] for entry in parts) / 1e9
    assert "not a time" in str(plans) and "backbone" in str(plans)


def test_our_pooling_is_charged_for_its_boxes_every_map_and_its_rois(plans):
    cells = sum(IMAGE[0] * IMAGE[1] // stride**2 for stride in (4, 8, 16))
    assert part(plans, "diffdet, unfused", "pooling 1").bytes == 4 * BOXES * 5 + 2 * 96 * (cells + BOXES * 5**2)


def test_the_fused_kernel_is_also_charged_for_both_matrices_and_its_weights(plans):
    plain, fused = part(plans, "diffdet", "pooling 1"), part(plans, "diffdet", "filtered pooling 2")
    assert fused.bytes - plain.bytes == 2 * 2 * (BOXES * 96 * 16 + 96 * 16 + 96 + 16)


def test_the_peer_never_stores_the_cells_that_it_gathers(plans):
    rois = 2 * BOXES * 5**2 * 96
    assert rois <= max(launch.written for launch in part(plans, "standard operators", "head").kernels) < 4 * rois


def test_no_kernel_only_transposes_a_feature_map(plans):
    names = [launch.name for launch in part(plans, "diffdet", "backbone").kernels]
    assert any("Tran" in name for name in names)  # it is among the fused operators that name a kernel
    assert not any(name.startswith("__myl_Tran_") for name in names)


@pytest.mark.parametrize("scales", [(), (64,)], ids=["per tensor", "per channel"])
@pytest.mark.parametrize("real", ["float16", "float"])
def test_rtx_never_fuses_a_quantiser_into_a_convolution(real, scales):
    """This is why INT8 is not recommended there. When a release does fuse them, that advice must go."""
    dtype, values = np.dtype(np.float16 if real == "float16" else np.float32), 2 * 64 * 32 * 32
    launches = launches_of(
        f"""layer (int8[batch, 64, height, width] x, int8 w, {real} ws, {real} s, int8 z) => (int8[n, 64, h, v] y) {{
            activations = DequantizeLinear(x, s, z)
            filters = DequantizeLinear<axis = 0>(w, ws)
            result = Conv<pads = [1, 1, 1, 1]>(activations, filters)
            y = QuantizeLinear(result, s, z)
        }}""",
        w=np.ones((64, 64, 3, 3), np.int8),
        ws=np.full(scales, 0.01, dtype),
        s=np.array(0.1, dtype),
        z=np.array(0, np.int8),
    )
    (convolution,) = (
        launch for launch in launches if launch.read >= values + 64 * 64 * 9 and "myl_" not in launch.name
    )
    assert convolution.read < 2 * values <= convolution.written


def test_without_rtx_the_refusal_names_the_extra(monkeypatch):
    monkeypatch.setattr(inspection, "installed", lambda module: False)
    with pytest.raises(DiffdetError, match=r"no GPU.*diffdet\[tensorrt-rtx\]"):
        inspection.planner.__wrapped__()
