"""Fuses each pooling with the dynamic filter after it (the instance interaction), so that one kernel runs both.

The fused node is a pooling node with the attribute `dynamic` and three more inputs. Two hold every box's two
matrices, without their bias. The third is one FP16 weight that holds both biases and both norms' scales and shifts.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...plugins.kernels import FilteredRoiAlign
from .editing import (
    HALF,
    add_gemm_without_bias,
    add_node,
    add_weight,
    array_of,
    attributes_of,
    inputs_of,
    name_of,
    producer_of,
    sort_and_prune,
)
from .pooling import pooling_nodes, spec_of
from .products import split_products

_EPSILON = 1e-5  # The fused kernel's layer norms always use this value.


class _Layer(NamedTuple):
    """The nodes of relu(norm(x @ matrix)), where a Gemm computes each box's matrix."""

    gemm: ir.Node
    norm: ir.Node
    result: ir.Value


def _reader_past_casts(value: ir.Value, operator: str) -> ir.Node | None:
    """Return the tensor's only reader, skipping any casts, if that reader is an `operator`."""
    readers = value.consumers()
    if len(readers) != 1:
        return None
    if readers[0].op_type == "Cast":
        return _reader_past_casts(readers[0].outputs[0], operator)
    return readers[0] if readers[0].op_type == operator else None


def _layer_after(rows: ir.Value) -> _Layer | None:
    """Return the layer that reads `rows`, or None if there is none that the kernel can run.

    The kernel cannot run a layer that is partly in FP32, as it is where calibration saw that FP16 could overflow.
    """
    product = _reader_past_casts(rows, "MatMul")
    if product is None or product.outputs[0].dtype != HALF:
        return None
    reshape = producer_of(inputs_of(product)[1], "Reshape")
    norm = _reader_past_casts(product.outputs[0], "LayerNormalization")
    if reshape is None or norm is None:
        return None
    gemm = producer_of(inputs_of(reshape)[0], "Gemm")
    relu = _reader_past_casts(norm.outputs[0], "Relu")
    if gemm is None or relu is None or relu.outputs[0].dtype != HALF:
        return None
    constants = [*inputs_of(gemm)[2:], *inputs_of(norm)[1:]]  # the bias, and the norm's scale and shift
    if len(constants) != 3 or not all(value.is_initializer() for value in constants):
        return None
    if not np.isclose(norm.attributes.get_float("epsilon", _EPSILON), _EPSILON):
        return None
    return _Layer(gemm, norm, relu.outputs[0])


def _without_bias(graph: ir.Graph, gemm: ir.Node) -> ir.Value:
    matrices = add_gemm_without_bias(graph, gemm)
    matrices.type = ir.TensorType(HALF)
    return matrices


def _fuse(graph: ir.Graph, pooling: ir.Node) -> bool:
    """Fuse one pooling with its filter, and return whether that was possible."""
    rois = pooling.outputs[0]
    flattened = [reader.outputs[0] for reader in rois.consumers() if reader.op_type == "Reshape"]
    narrow = next(filter(None, map(_layer_after, flattened)), None)
    widen = _layer_after(narrow.result) if narrow else None
    if narrow is None or widen is None or rois.dtype != HALF:
        return False
    biases = [array_of(inputs_of(layer.gemm)[2]) for layer in (narrow, widen)]
    norms = [array_of(value) for layer in (narrow, widen) for value in inputs_of(layer.norm)[1:]]
    bins, dynamic, channels = spec_of(pooling).bins, len(norms[0]), len(norms[2])
    if not FilteredRoiAlign.supports(bins, channels, dynamic):
        return False

    name = f"{name_of(rois)}.filtered"
    parameters = add_weight(graph, f"{name}.parameters", np.concatenate([*biases, *norms]).astype(np.float16))
    inputs = [*inputs_of(pooling), _without_bias(graph, narrow.gemm), _without_bias(graph, widen.gemm), parameters]
    attributes = attributes_of(pooling)
    filtered = ir.Value(name=name, type=ir.TensorType(HALF), shape=ir.Shape(["batch", "boxes", bins**2, channels]))
    attributes["dynamic"] = dynamic
    graph.append(ir.node(pooling.op_type, inputs, attributes, domain=pooling.domain, outputs=[filtered], name=name))
    shape = add_weight(graph, f"{name}.shape", np.array([-1, bins**2, channels]))
    rows = add_node(graph, "Reshape", [filtered, shape], f"{name}.rows")
    rows.type = ir.TensorType(HALF)
    widen.result.replace_all_uses_with(rows)
    return True


def fuse_filters(head: ir.Model) -> int:
    """Rewrite an FP16 head in place, and return the number of stages that were fused.

    The first stage also keeps a plain pooling, since its boxes' features start as the mean of their RoIs.
    """
    split_products(head)
    fused = sum(_fuse(head.graph, node) for node in pooling_nodes(head))
    sort_and_prune(head)
    return fused
