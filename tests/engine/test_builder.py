"""Lowering the graphs, and compiling them with a real TensorRT."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from diffdet import DiffdetError
from diffdet.data.files import user_cache
from diffdet.engine import gpu, probe
from diffdet.engine.bundle import GRAPHS, PROBE, Bundle
from diffdet.engine.half import narrow
from diffdet.engine.onnxruntime_backend import OnnxRuntimeBackend
from diffdet.engine.tensorrt.library import Library, library
from diffdet.engine.tensorrt.lowering import lower, plugin_nodes
from diffdet.engine.tensorrt.store import Engines
from diffdet.errors import installed
from onnx import TensorProto, numpy_helper
from support import assert_refused, needs


def lowered(graph, precision, plugins=False):
    return lower(Bundle.open().read(GRAPHS[graph]), precision, plugins)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_build_compiles_both_graphs_in_the_precision_asked_for(cli, bundle_copy, precision):
    needs(installed("tensorrt_rtx") or installed("tensorrt"), "TensorRT or TensorRT-RTX")
    code, out, _ = cli("build", bundle_copy, "--precision", precision, "--max-batch", 2, "--max-boxes", 4000)
    assert code == 0 and "TensorRT" in out and precision in out
    (record,) = (json.loads(path.read_text()) for path in bundle_copy.glob("engines/*.json"))
    assert record["profile"] == {"batch": 2, "boxes": 4000, "size": 1024}
    assert record["plugin_layers"] == (1 if record["plugins"] else 0)
    backbone, head = sorted(bundle_copy.glob("engines/*.engine"))
    assert head.stat().st_size > 5e5
    assert (backbone.stat().st_size > 4 * 3e6) == (precision == "fp32")  # it has 3 M weights


def test_a_damaged_graph_leaves_no_engine(cli, bundle_copy):
    needs(installed("tensorrt_rtx") or installed("tensorrt"), "TensorRT or TensorRT-RTX")
    (bundle_copy / "head.onnx").write_bytes(b"damaged")
    assert_refused(cli("build", bundle_copy), "head.onnx", "damaged")
    assert not (bundle_copy / "engines").exists()


@pytest.mark.parametrize("graph", GRAPHS)
def test_fp16_covers_the_layers_and_spares_geometry_and_norms(graph):
    model = onnx.shape_inference.infer_shapes(lowered(graph, "fp16"), check_type=True, strict_mode=True)
    types = {i.name: i.type.tensor_type.elem_type for i in (*model.graph.value_info, *model.graph.output)}

    def types_of(*operators):
        return {types[node.output[0]] for node in model.graph.node if node.op_type in operators}

    assert types_of("Conv", "Gemm", "MatMul", "Softmax", "MaxPool") == {TensorProto.FLOAT16}
    assert types_of("LayerNormalization", "Sin", "Cos", "Atan", "Exp", "TopK") == {TensorProto.FLOAT}
    for tensor in (*model.graph.input, *model.graph.output):
        assert (tensor.type.tensor_type.elem_type == TensorProto.FLOAT16) == (tensor.name in ("p2", "p3", "p4"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_lowered_graphs_pass_the_probe(precision):
    backend = OnnxRuntimeBackend(*(lowered(graph, precision).SerializeToString() for graph in GRAPHS))
    errors = probe.check(backend, Bundle.open().read(PROBE), precision, "the lowered graphs")
    assert (errors["p2"] > 1e-5) == (precision == "fp16")


def test_the_parser_is_left_no_choice():
    inlined, stripped = lowered("head", "fp16"), lowered("head", "fp16", plugins=True)
    assert not inlined.functions and not stripped.functions and not plugin_nodes(inlined)
    assert len(plugin_nodes(stripped)) == 1
    for node in plugin_nodes(stripped):
        fields = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        assert (node.op_type, fields["plugin_namespace"], fields["strides"]) == (
            "MultiLevelRoiAlign",
            b"diffdet",
            [4, 8, 16],
        )


def test_a_weight_beyond_fp16_is_refused():
    with pytest.raises(DiffdetError, match="huge does not fit"):
        narrow(numpy_helper.from_array(np.float32([1e5]), "huge"), "half")


def test_two_processes_building_one_int8_engine_leave_it_whole(calibrated_copy):
    needs(installed("tensorrt_rtx") or installed("tensorrt"), "TensorRT or TensorRT-RTX")
    command = [sys.executable, "-m", "diffdet", "build", calibrated_copy, "--precision", "int8"]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    (engines,) = Engines.stored(Bundle.open(calibrated_copy))
    assert engines.record.precision == "int8" and all(engines.read(graph) for graph in GRAPHS)


def test_a_jetson_builds_within_an_eighth_of_its_memory_and_with_a_timing_cache(monkeypatch):
    trt = pytest.importorskip("tensorrt_rtx")  # for its enumerations
    monkeypatch.setattr(gpu, "first_gpu", lambda: gpu.Gpu("Orin", "8.7", 8 << 30, True, "12.6", 1))
    library()
    config = Library(trt, rtx=False).builder_config(None)
    assert config.memory_pool_limits == {trt.MemoryPoolType.WORKSPACE: 1 << 30}
    assert config.timing_cache_path.startswith(str(user_cache()))
