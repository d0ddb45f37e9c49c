"""Rewrites a bundle's graphs for OpenVINO."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedOpsetsPass

from . import cpu_lowering
from .cutting import cut_at_poolings
from .editing import (
    FLOAT,
    HALF,
    add_cast,
    add_node,
    add_weight,
    array_of,
    inputs_of,
    load,
    name_of,
    redirect,
    serialise,
    sort_and_prune,
)
from .half import cast_to_half
from .pooling import inlined_fixed_poolings, pooling_nodes, spec_of
from .products import split_products
from .winograd import use_winograd

BFLOAT = ir.DataType.BFLOAT16
_MIN_BF16_CHANNELS = 128  # In a head with fewer channels, BF16 saves little time and moves the boxes.


class HeadSegment(NamedTuple):
    """A part of the head that runs as one graph. Tensors keep their names from one segment to the next."""

    graph: bytes
    is_pooling: bool  # an adaptive pooling, which runs on ONNX Runtime


def _pool_in_fp32(graph: ir.Graph, pooling: ir.Node) -> None:
    """Cast a pooling's result instead of its feature maps, which every step would otherwise cast again."""
    for index, feature_map in enumerate(inputs_of(pooling)[1:], start=1):
        cast = feature_map.producer()
        if cast is not None:
            pooling.replace_input_with(index, inputs_of(cast)[0])
    pooled = pooling.outputs[0]
    uses = pooled.uses()
    pooled.type = ir.TensorType(FLOAT)
    redirect(uses, add_cast(graph, pooled, HALF, f"{name_of(pooled)}.bf16"))


def _cast_to_bfloat(model: ir.Model) -> None:
    """Cast to BF16 what a GPU runs in FP16, except pooling and the feature maps. Sort the graph afterwards.

    If OpenVINO chose what to cast, it would also round the coordinates to BF16's 8 bits.
    """
    graph = model.graph
    cast_to_half(model, maps=())
    for pooling in pooling_nodes(model):
        _pool_in_fp32(graph, pooling)
    for weight in graph.initializers.values():
        if weight.dtype == HALF:
            weight.const_value = ir.tensor(array_of(weight).astype(BFLOAT.numpy()), name=weight.name)
            weight.type = ir.TensorType(BFLOAT)
    for node in graph:
        if node.op_type == "Cast" and node.attributes.get_int("to") == HALF:
            node.attributes.add(ir.AttrInt64("to", BFLOAT))
        for output in node.outputs:
            if output.dtype == HALF:
                output.type = ir.TensorType(BFLOAT)


def _use_embedding_bags(model: ir.Model, table: ir.Value) -> None:
    """Turn each inlined fixed pooling into one weighted sum of the table's rows, which stores no gathered cells."""
    graph = model.graph
    for pooling in inlined_fixed_poolings(graph):
        pooled = pooling.product.outputs[0]
        name = name_of(pooled)
        # OpenVINO reads this as its EmbeddingBagPackedSum(table, rows, weights). Mode 0 means a sum.
        inputs = [table, inputs_of(pooling.gather)[1], None, inputs_of(pooling.unsqueeze)[0]]
        bag = ir.node("ATen", inputs, {"operator": "embedding_bag", "mode": 0}, outputs=[ir.Value(name=f"{name}.bag")])
        graph.append(bag)
        axis = add_weight(graph, f"{name}.axis", np.array([1]))
        pooled.replace_all_uses_with(add_node(graph, "Unsqueeze", [bag.outputs[0], axis], f"{name}.sums"))


def input_dimensions(model: ir.Model) -> dict[str, list[int | str | None]]:
    """Return each input's dimensions. A static one is a number, and a dynamic one is its name."""
    return {
        name_of(value): [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]
        for value in model.graph.inputs
    }


def serialise_inlined(model: ir.Model) -> bytes:
    """Inline the model's local functions, which OpenVINO cannot read, and return it serialised."""
    sort_and_prune(model)
    InlinePass()(model)
    RemoveUnusedOpsetsPass()(model)
    return serialise(model)


def lower_backbone(content: bytes, precision: str) -> bytes:
    """Return the stored backbone, rewritten for OpenVINO."""
    model = load(content)
    if precision == "bf16":
        _cast_to_bfloat(model)
    else:
        use_winograd(model, scanned=False)
    return serialise_inlined(model)


def _pooling_alone(head: ir.Model, pooling: ir.Node) -> bytes:
    """Return a graph that holds only this pooling, lowered for ONNX Runtime."""
    graph = ir.convenience.extract(head.graph, inputs_of(pooling), list(pooling.outputs))
    model = ir.Model(graph, ir_version=head.ir_version, functions=list(head.functions.values()))
    return cpu_lowering.lower_head(serialise(model))


def lower_head(content: bytes, precision: str) -> list[HeadSegment]:
    """Return the stored head, rewritten for OpenVINO, as segments to run in order.

    The head is cut at each adaptive pooling, since OpenVINO's RoiAlign would take as long as all the rest.
    """
    model = load(content)
    split_products(model)
    if precision == "bf16" and cpu_lowering.pooled_channels(model) >= _MIN_BF16_CHANNELS:
        _cast_to_bfloat(model)
        sort_and_prune(model)
    adaptive = [node for node in pooling_nodes(model) if not spec_of(node).samples]
    poolings = iter([_pooling_alone(model, node) for node in adaptive])
    table = cpu_lowering.add_table(model)
    adaptive_functions = {node.op_type for node in adaptive}
    InlinePass(criteria=lambda function: function.name not in adaptive_functions)(model)
    _use_embedding_bags(model, table)
    sort_and_prune(model)
    segments = []
    for part in cut_at_poolings(model):
        if isinstance(part, ir.Model):
            segments.append(HeadSegment(serialise_inlined(part), is_pooling=False))
        else:
            segments.append(HeadSegment(next(poolings), is_pooling=True))
    return segments
