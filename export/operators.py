"""The ONNX operators that a bundle may use.

TensorRT-RTX parses more than JetPack's TensorRT 10.3, so compiling a graph there proves too little.
Each of these is in onnx-tensorrt's table of supported operators for TensorRT 10.1.
"""

import onnx

from ..engine.graphs.pooling import dense_form

ALLOWED = frozenset(
    """
    Abs Add And ArgMax Atan AveragePool BatchNormalization Cast CastLike Ceil Clip Concat Constant ConstantOfShape
    Conv Cos Div Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm GlobalAveragePool Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log MatMul Max
    MaxPool Min Mod Mul Neg Not Or Pad Pow Range Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu
    Reshape Resize RoiAlign Shape Sigmoid Sign Sin Slice Softmax Split Sqrt Squeeze Sub Tanh Tile TopK
    Transpose Unsqueeze Where
    """.split()  # noqa: SIM905
)


def unsupported(model: onnx.ModelProto) -> list[str]:
    """Return the model's operators that are not allowed. The forms of pooling that only a CPU calls are exempt."""
    called = {name for node in model.graph.node for name in (node.op_type, dense_form(node.op_type))}
    nodes = list(model.graph.node)
    for function in model.functions:
        if function.name in called:
            nodes.extend(function.node)
    return sorted({node.op_type for node in nodes if not node.domain} - ALLOWED)
