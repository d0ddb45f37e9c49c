"""TensorRT's own FP16 and INT8 graphs on a CPU, for their accuracy and not their speed.

ONNX Runtime would run a chain of FP16 nodes in FP32, and hide an overflow. Here each node computes in
FP32 and its result is rounded to FP16. An engine fuses nodes, so it rounds less often; some of its
kernels also add up in FP16, which this does not show.
"""

from collections.abc import Collection, Mapping

import onnx
from onnx import TensorProto, helper

from .half import cast_to_half, load
from .onnxruntime_backend import OnnxRuntimeBackend


def _rounding(content: bytes, wide: Collection[str]) -> bytes:
    cast_to_half(model := load(content), wide)
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    graph, nodes = model.graph, []
    described = (*graph.input, *graph.output, *graph.value_info)
    halves = {info.name for info in described if info.type.tensor_type.elem_type == TensorProto.FLOAT16}
    halves |= {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT16}
    widened: set[str] = set()
    for node in graph.node:
        made = [] if node.op_type == "Cast" else [name for name in node.output if name in halves]
        if node.op_type not in ("Cast", "Shape"):
            for name in sorted(halves.intersection(node.input) - widened):
                nodes.append(helper.make_node("Cast", [name], [f"{name}.read"], to=TensorProto.FLOAT))
                widened.add(name)
            node.input[:] = [f"{name}.read" if name in halves else name for name in node.input]
            node.output[:] = [f"{name}.exact" if name in halves else name for name in node.output]
        nodes += [node, *(helper.make_node("Cast", [f"{x}.exact"], [x], to=TensorProto.FLOAT16) for x in made)]
    rewritten = onnx.GraphProto(node=nodes)
    del graph.node[:], graph.value_info[:]
    graph.MergeFrom(rewritten)
    return model.SerializeToString()


def simulate(graphs: Mapping[str, tuple[bytes, Collection[str]]], precision: str) -> OnnxRuntimeBackend:
    """From each graph and the tensors in it that stay in FP32."""
    backbone, head = (graphs[n][0] if precision == "fp32" else _rounding(*graphs[n]) for n in ("backbone", "head"))
    return OnnxRuntimeBackend(backbone, head, precision, fuse=False)
