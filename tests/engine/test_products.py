import numpy as np
import onnx
import onnx.parser
import pytest
from diffdet.engine.backends.onnxruntime import Session
from diffdet.engine.graphs.editing import parse, serialise
from diffdet.engine.graphs.products import split_products
from onnx import numpy_helper

WEIGHTS = {
    "fp32": "",
    "fp16": "w = Cast<to = 1>(stored)",
    "int8": "w = DequantizeLinear<axis = 0>(stored, scale)",
}


def graph_with(kind, outputs="a, b"):
    rng = np.random.default_rng(0)
    stored = (rng.normal(size=(6, 4)) * 20).astype(kind.replace("fp", "float"))
    weight = "stored" if kind == "fp32" else "w"
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[n, 4] x) => ({", ".join(f"float[n, ?] {name}" for name in outputs.split(", "))}) {{
            {WEIGHTS[kind]}
            whole = Gemm<transB = 1>(x, {weight}, bias)
            a, b = Split<axis = 1, num_outputs = 2>(whole)
        }}""")
    arrays = {"stored": stored, "bias": rng.random(6, np.float32)}
    if kind == "int8":
        arrays["scale"] = rng.random(6, np.float32)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model.SerializeToString()


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_split_product_gives_the_same_parts_without_a_split(kind):
    content = graph_with(kind)
    model = parse(content)
    split_products(model)
    assert [node.op_type for node in model.graph if node.op_type in ("Gemm", "Split")] == ["Gemm", "Gemm"]
    inputs = {"x": np.random.default_rng(1).random((5, 4), np.float32)}
    actual, wanted = Session(serialise(model))(inputs), Session(content)(inputs)
    for name in "ab":
        np.testing.assert_allclose(actual[name], wanted[name], rtol=1e-5, atol=1e-5)


def test_a_product_that_is_also_read_whole_stays():
    model = parse(graph_with("fp32", "a, b, whole"))
    split_products(model)
    assert [node.op_type for node in model.graph] == ["Gemm", "Split"]
