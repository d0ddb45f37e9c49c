"""Rewrites a bundle's graphs for OpenVINO."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedOpsetsPass

from . import cpu_lowering
from .cutting import cut_at_poolings
from .editing import FLOAT, HALF, add_cast, add_node, add_weight, array_of, inputs_of, load, name_of, serialise, tidy
from .half import cast_to_half
from .pooling import pooling_nodes, spec_of
from .products import split_products
from .winograd import use_winograd

BFLOAT = ir.DataType.BFLOAT16
_NARROWEST_IN_BF16 = 128  # channels. In a narrower head BF16 saves little time, and moves the boxes.


class Piece(NamedTuple):
    """A part of the head. Tensors keep their names from piece to piece."""

    graph: bytes
    is_pooling: bool  # and so for ONNX Runtime


def _pool_in_fp32(graph: ir.Graph, pooling: ir.Node) -> None:
    """Undo the casts of its maps, which every step would pay for, and cast its result."""
    for index, cells in enumerate(inputs_of(pooling)):
        cast = cells.producer()
        if index and cast is not None:
            pooling.replace_input_with(index, inputs_of(cast)[0])
    pooled = pooling.outputs[0]
    readers = pooled.uses()
    pooled.type = ir.TensorType(FLOAT)
    narrowed = add_cast(graph, pooled, HALF, f"{name_of(pooled)}.bf16")
    for reader, index in readers:
        reader.replace_input_with(index, narrowed)


def _cast_to_bfloat(model: ir.Model) -> None:
    """Put in BF16 what a GPU has in FP16, but for pooling and the feature maps. Call `tidy` afterwards.

    Left to choose, OpenVINO would also round the coordinates, to 8 bits.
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


def _before_cast(value: ir.Value, operator: str) -> ir.Node | None:
    """The node of this `operator` whose result a pooling's body has cast to the maps' type."""
    cast = value.producer()
    source = inputs_of(cast)[0].producer() if cast is not None and cast.op_type == "CastLike" else None
    return source if source is not None and source.op_type == operator else None


def _use_embedding_bags(model: ir.Model, table: ir.Value) -> None:
    """Make each inlined fixed pooling one weighted sum of the table's rows, which stores no gathered cells."""
    graph = model.graph
    for product in [node for node in graph if node.op_type == "MatMul"]:
        weights, cells = inputs_of(product)
        unsqueeze, gather = _before_cast(weights, "Unsqueeze"), _before_cast(cells, "Gather")
        if unsqueeze is None or gather is None:
            continue
        name = name_of(product.outputs[0])
        # OpenVINO reads this as its EmbeddingBagPackedSum(table, rows, weights). The mode 0 sums.
        inputs = [table, inputs_of(gather)[1], None, inputs_of(unsqueeze)[0]]
        bag = ir.node("ATen", inputs, {"operator": "embedding_bag", "mode": 0}, outputs=[ir.Value(name=f"{name}.bag")])
        graph.append(bag)
        axis = add_weight(graph, f"{name}.axis", np.array([1]))
        product.outputs[0].replace_all_uses_with(add_node(graph, "Unsqueeze", [bag.outputs[0], axis], f"{name}.sums"))


def input_dimensions(model: ir.Model) -> dict[str, list[int | str | None]]:
    """Each input's dimensions: numbers, or the names of dynamic ones."""
    return {
        name_of(value): [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]
        for value in model.graph.inputs
    }


def inlined(model: ir.Model) -> bytes:
    """OpenVINO reads no local functions."""
    tidy(model)
    InlinePass()(model)
    RemoveUnusedOpsetsPass()(model)
    return serialise(model)


def lower_backbone(content: bytes, precision: str) -> bytes:
    model = load(content)
    if precision == "bf16":
        _cast_to_bfloat(model)
    else:
        use_winograd(model, scanned=False)
    return inlined(model)


def _pooling_alone(head: ir.Model, pooling: ir.Node) -> bytes:
    graph = ir.convenience.extract(head.graph, inputs_of(pooling), list(pooling.outputs))
    model = ir.Model(graph, ir_version=head.ir_version, functions=list(head.functions.values()))
    return cpu_lowering.lower_head(serialise(model))


def lower_head(content: bytes, precision: str) -> list[Piece]:
    """The head is cut at each adaptive pooling, which OpenVINO's RoiAlign would make as slow as all the rest."""
    model = load(content)
    split_products(model)
    if precision == "bf16" and cpu_lowering.pooled_channels(model) >= _NARROWEST_IN_BF16:
        _cast_to_bfloat(model)
        tidy(model)
    adaptive = [node for node in pooling_nodes(model) if not spec_of(node).samples]
    poolings = iter([_pooling_alone(model, node) for node in adaptive])
    table = cpu_lowering.add_table(model)
    kept = {node.op_type for node in adaptive}
    InlinePass(criteria=lambda function: function.name not in kept)(model)
    _use_embedding_bags(model, table)
    tidy(model)
    return [
        Piece(inlined(part), False) if isinstance(part, ir.Model) else Piece(next(poolings), True)
        for part in cut_at_poolings(model)
    ]
