"""Turns a bundle's portable graphs into the graphs that TensorRT compiles."""

import math
from collections.abc import Collection, Mapping

import onnx_ir as ir

from ..backends.interface import Shape
from .cutting import cut_at_poolings
from .editing import load, name_of, sort_and_prune
from .half import cast_to_half
from .plan import KERNEL, PLUGIN, Pooling
from .pooling import pooled_maps, use_plugin, use_standard_operators
from .shortcuts import join_shortcuts
from .weighted_sums import use_weighted_sums


def at_precision(
    graphs: Mapping[str, bytes], precision: str, fp32_tensors: Mapping[str, Collection[str]]
) -> dict[str, ir.Model]:
    """Return the backbone and the head, with the types in which an engine computes them.

    `fp32_tensors` names, for each graph, the tensors that stay in FP32. For INT8 the `graphs` must have their Q/DQ
    nodes already, and the rest of the network is cast to FP16.
    """
    models = {name: load(content) for name, content in graphs.items()}
    if precision != "fp32":
        maps = pooled_maps(models["head"])
        for name, model in models.items():
            cast_to_half(model, maps, fp32_tensors.get(name, ()))
    return models


def lower_backbone(backbone: ir.Model) -> ir.Model:
    """Rewrite the backbone for TensorRT in place, and return it."""
    join_shortcuts(backbone)
    # TensorRT lets only a cast read a uint8 input, so the image's shape is taken from its cast.
    for image in backbone.graph.inputs:
        if image.dtype == ir.DataType.UINT8:
            (cast,) = (reader for reader in image.consumers() if reader.op_type == "Cast")
            for reader, index in image.uses():
                if reader.op_type == "Shape":
                    reader.replace_input_with(index, cast.outputs[0])
    sort_and_prune(backbone)
    return backbone


def lower_head(head: ir.Model, route: str) -> list[ir.Model | Pooling]:
    """Return the graphs to compile and the kernel launches between them, in running order.

    `route` is one of `plan.KERNEL`, `plan.PLUGIN` and `plan.STANDARD`. The last two rewrite `head` in place, and
    return it as the only graph.
    """
    if route == KERNEL:
        return cut_at_poolings(head)
    if route == PLUGIN:
        use_plugin(head)
    else:
        use_standard_operators(head)
        use_weighted_sums(head)
    return [head]


def input_shapes(model: ir.Model, shape: Shape) -> dict[str, tuple[int, ...]]:
    """Return each input's dimensions for a frame of this `shape`.

    A dynamic dimension is named after a field of `Shape`, and may be divided by a stride, as in "height/8".
    """

    def length(dim: int | ir.SymbolicDim) -> int:
        if isinstance(dim, int):
            return dim
        name, _, stride = str(dim.value).partition("/")
        return math.ceil(getattr(shape, name) / int(stride or 1))

    return {name_of(value): tuple(map(length, value.shape or ())) for value in model.graph.inputs}
