"""Joins each pooling with the instance interaction's filter after it, which one kernel can then run.

The fused node is a pooling node with the attribute `dynamic` and three further inputs: every box's two matrices
without their bias, and one FP16 weight of the two biases and the two norms' scales and shifts.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...plugins.kernels import FilteredRoiAlign
from .editing import HALF, add_node, add_weight, array_of, inputs_of, name_of, tidy
from .pooling import pooling_nodes, spec_of
from .products import split_products

_EPSILON = 1e-5  # the kernel's


class _Layer(NamedTuple):
    """relu(norm(x @ matrix)), where a Gemm makes each box's matrix."""

    gemm: ir.Node
    norm: ir.Node
    result: ir.Value


def _next(value: ir.Value, operator: str) -> ir.Node | None:
    """The tensor's only reader, beyond any cast, if it is of this kind."""
    readers = value.consumers()
    if len(readers) != 1:
        return None
    if readers[0].op_type == "Cast":
        return _next(readers[0].outputs[0], operator)
    return readers[0] if readers[0].op_type == operator else None


def _layer_after(rows: ir.Value) -> _Layer | None:
    """None also if part of it is in FP32, as where calibration saw that FP16 could overflow."""
    product = _next(rows, "MatMul")
    if product is None or product.outputs[0].dtype != HALF:
        return None
    reshape, norm = inputs_of(product)[1].producer(), _next(product.outputs[0], "LayerNormalization")
    if reshape is None or reshape.op_type != "Reshape" or norm is None:
        return None
    gemm, relu = inputs_of(reshape)[0].producer(), _next(norm.outputs[0], "Relu")
    if gemm is None or gemm.op_type != "Gemm" or relu is None or relu.outputs[0].dtype != HALF:
        return None
    constants = [*inputs_of(gemm)[2:], *inputs_of(norm)[1:]]
    if len(constants) != 3 or not all(value.is_initializer() for value in constants):
        return None
    usual_norm = np.isclose(norm.attributes.get_float("epsilon", _EPSILON), _EPSILON)
    return _Layer(gemm, norm, relu.outputs[0]) if usual_norm else None


def _without_bias(graph: ir.Graph, gemm: ir.Node) -> ir.Value:
    attributes = {name: attribute.value for name, attribute in gemm.attributes.items()}
    matrices = add_node(graph, "Gemm", inputs_of(gemm)[:2], f"{gemm.outputs[0].name}.unbiased", **attributes)
    matrices.type = ir.TensorType(HALF)
    return matrices


def _fuse(graph: ir.Graph, pooling: ir.Node) -> bool:
    rois = pooling.outputs[0]
    flattened = [reader.outputs[0] for reader in rois.consumers() if reader.op_type == "Reshape"]
    narrow = next(filter(None, map(_layer_after, flattened)), None)
    widen = _layer_after(narrow.result) if narrow else None
    if narrow is None or widen is None or rois.dtype != HALF:
        return False
    biases = [array_of(inputs_of(layer.gemm)[2]) for layer in (narrow, widen)]
    norms = [array_of(value) for layer in (narrow, widen) for value in inputs_of(layer.norm)[1:]]
    bins, dynamic, channels = spec_of(pooling).bins, len(norms[0]), len(norms[2])
    if not FilteredRoiAlign.takes(bins, channels, dynamic):
        return False

    name = f"{name_of(rois)}.filtered"
    parameters = add_weight(graph, f"{name}.parameters", np.concatenate([*biases, *norms]).astype(np.float16))
    inputs = [*inputs_of(pooling), _without_bias(graph, narrow.gemm), _without_bias(graph, widen.gemm), parameters]
    attributes = {key: attribute.value for key, attribute in pooling.attributes.items()}
    filtered = ir.Value(name=name, type=ir.TensorType(HALF), shape=ir.Shape(["batch", "boxes", bins**2, channels]))
    attributes["dynamic"] = dynamic
    graph.append(ir.node(pooling.op_type, inputs, attributes, domain=pooling.domain, outputs=[filtered], name=name))
    shape = add_weight(graph, f"{name}.shape", np.array([-1, bins**2, channels]))
    rows = add_node(graph, "Reshape", [filtered, shape], f"{name}.rows")
    rows.type = ir.TensorType(HALF)
    widen.result.replace_all_uses_with(rows)
    return True


def fuse_filters(head: ir.Model) -> int:
    """Rewrite an FP16 head in place, and return the number of stages that the kernel takes.

    The first stage keeps a plain pooling too, since its boxes' features start as the mean of their RoIs.
    """
    split_products(head)
    fused = sum(_fuse(head.graph, node) for node in pooling_nodes(head))
    tidy(head)
    return fused
