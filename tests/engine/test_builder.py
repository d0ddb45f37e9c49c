"""Lowering the graphs, and compiling them with a real TensorRT."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from diffdet import DiffdetError
from diffdet.data.files import user_cache
from diffdet.engine.backends.onnxruntime import OnnxRuntimeBackend
from diffdet.engine.backends.tensorrt.library import Library, library
from diffdet.engine.backends.tensorrt.store import StoredEngines
from diffdet.engine.bundle import GRAPHS, PROBE, Bundle, BundleAtPrecision
from diffdet.engine.checks import probe
from diffdet.engine.cuda import driver
from diffdet.engine.graphs.editing import add_weight, serialise
from diffdet.engine.graphs.half import half_weight
from diffdet.engine.graphs.lowering import at_precision, lower_backbone, lower_head
from diffdet.engine.graphs.plan import KERNEL, PLUGIN, STANDARD
from diffdet.engine.graphs.pooling import pooling_nodes
from diffdet.errors import installed
from onnx import TensorProto
from support import assert_refused, needs


def typed(precision):
    return at_precision(BundleAtPrecision(Bundle.open(), "fp32").graphs(), precision, {})


def lowered(graph, precision, route=STANDARD):
    model = typed(precision)[graph]
    return lower_backbone(model) if graph == "backbone" else lower_head(model, route)[0]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_build_compiles_both_graphs_in_the_precision_asked_for(cli, bundle_copy, precision):
    needs(installed("tensorrt_rtx") or installed("tensorrt"), "TensorRT or TensorRT-RTX")
    code, out, _ = cli("build", bundle_copy, "--precision", precision, "--max-batch", 2, "--max-boxes", 4000)
    assert code == 0 and "TensorRT" in out and precision in out
    (record,) = (json.loads(path.read_text()) for path in bundle_copy.glob("engines/*.json"))
    assert record["profile"] == {"batch": 2, "boxes": 4000, "size": 1024}
    assert len(record["head"]) == (1 if record["plugin"] else 3) and bool(record["fused_head"]) == (precision == "fp16")
    (backbone,), head = bundle_copy.glob("engines/backbone*"), bundle_copy.glob("engines/head*")
    assert sum(path.stat().st_size for path in head) > 5e5
    weights = sum(weight.const_value.size for weight in typed("fp32")["backbone"].graph.initializers.values())
    assert (backbone.stat().st_size > 4 * weights) == (precision == "fp32")


def test_a_damaged_graph_leaves_no_engine(cli, bundle_copy):
    needs(installed("tensorrt_rtx") or installed("tensorrt"), "TensorRT or TensorRT-RTX")
    (bundle_copy / "head.onnx").write_bytes(b"damaged")
    assert_refused(cli("build", bundle_copy), "head.onnx", "damaged")
    assert not (bundle_copy / "engines").exists()


@pytest.mark.parametrize("graph", GRAPHS)
def test_fp16_covers_the_layers_and_spares_geometry_and_norms(graph):
    model = onnx.shape_inference.infer_shapes(ir.to_proto(lowered(graph, "fp16")), check_type=True, strict_mode=True)
    types = {i.name: i.type.tensor_type.elem_type for i in (*model.graph.value_info, *model.graph.output)}

    def types_of(*operators):
        return {types[node.output[0]] for node in model.graph.node if node.op_type in operators}

    assert types_of("Conv", "Gemm", "MatMul", "Softmax", "MaxPool") == {TensorProto.FLOAT16}
    assert types_of("LayerNormalization", "Sin", "Cos", "Atan", "Exp", "TopK") == {TensorProto.FLOAT}
    for tensor in (*model.graph.input, *model.graph.output):
        assert (tensor.type.tensor_type.elem_type == TensorProto.FLOAT16) == (tensor.name in ("p2", "p3", "p4"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_lowered_graphs_pass_the_probe(precision):
    backend = OnnxRuntimeBackend.of({graph: serialise(lowered(graph, precision)) for graph in GRAPHS})
    errors = probe.check(backend, Bundle.open().read(PROBE), precision, "the lowered graphs")
    assert (errors["p2"] > 1e-5) == (precision == "fp16")


def test_the_parser_is_left_no_choice():
    inlined, stripped = lowered("head", "fp16"), lowered("head", "fp16", PLUGIN)
    assert not inlined.functions and not stripped.functions and not pooling_nodes(inlined)
    assert len(pooling_nodes(stripped)) == 1
    for node in pooling_nodes(stripped):
        fields = {name: attribute.value for name, attribute in node.attributes.items()}
        assert (node.op_type, fields["plugin_namespace"], list(fields["strides"])) == (
            "MultiLevelRoiAlign",
            "diffdet",
            [4, 8, 16],
        )


def test_only_a_cast_reads_the_uint8_image():
    assert [reader.op_type for reader in lowered("backbone", "fp16").graph.inputs[0].consumers()] == ["Cast"]


def test_the_cut_leaves_the_dynamic_weights_in_the_piece_that_uses_them():
    first, pooling, second = lower_head(typed("fp16")["head"], KERNEL)
    assert not any(node.op_type in ("Gemm", "MatMul") for node in first.graph)
    handed_on = {value.name: value for value in second.graph.inputs}
    assert pooling.boxes in {value.name for value in first.graph.outputs} and pooling.maps == ("p2", "p3", "p4")
    assert handed_on[pooling.output].dtype == ir.DataType.FLOAT16 and not set(pooling.maps) & handed_on.keys()


def test_a_weight_beyond_fp16_is_refused():
    with pytest.raises(DiffdetError, match="huge does not fit"):
        graph = ir.Graph([], [], nodes=[])
        half_weight(graph, add_weight(graph, "huge", np.float32([1e5])), "half")


def test_two_processes_building_one_int8_engine_leave_it_whole(calibrated_copy):
    needs(installed("tensorrt_rtx") or installed("tensorrt"), "TensorRT or TensorRT-RTX")
    command = [sys.executable, "-m", "diffdet", "build", calibrated_copy, "--precision", "int8"]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    (engines,) = StoredEngines.find_all(Bundle.open(calibrated_copy))
    assert engines.metadata.precision == "int8" and all(map(engines.read, engines.metadata.files))


def configuration(rtx):
    trt = pytest.importorskip("tensorrt_rtx")
    library()
    from polygraphy.backend.trt import Profile, network_from_onnx_bytes

    builder, network, _parser = network_from_onnx_bytes(serialise(lowered("backbone", "fp32")), strongly_typed=True)
    profile = Profile().add("image", *[(1, 32, 32, 3)] * 3).add("size", *[(1, 2)] * 3)
    return trt, Library(trt, rtx).builder_config(builder, network, profile), builder


def test_engines_are_built_with_the_flag_that_proves_they_can_be_captured():
    trt, config, _builder = configuration(rtx=True)
    assert config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION) and not config.get_flag(trt.BuilderFlag.TF32)


def test_a_jetson_builds_within_an_eighth_of_its_memory_and_with_a_timing_cache(monkeypatch):
    monkeypatch.setattr(driver, "first_gpu", lambda: driver.Gpu("Orin", 87, 8 << 30, True, (12, 6), 1))
    trt, config, _builder = configuration(rtx=False)  # TensorRT-RTX's builder takes the same calls
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 1 << 30
    assert Library(trt, rtx=False).timing_cache().startswith(str(user_cache()))
