"""From a bundle's portable graphs to those that TensorRT parses."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from ..backends.interface import Shape
from .cutting import cut_at_poolings
from .editing import load, name_of, tidy
from .half import cast_to_half
from .plan import KERNEL, PLUGIN, Pooling
from .pooling import pooled_maps, use_plugin, use_standard_operators
from .shortcuts import join_shortcuts
from .weighing import weigh_by_sums


def at_precision(
    graphs: Mapping[str, bytes], precision: str, fp32_tensors: Mapping[str, Collection[str]]
) -> dict[str, ir.Model]:
    """The backbone and the head, typed as an engine computes them. In each, the `fp32_tensors` tensors stay in FP32.

    For INT8 the `graphs` have their Q/DQ nodes, and the rest of the network is in FP16.
    """
    models = {name: load(content) for name, content in graphs.items()}
    if precision != "fp32":
        maps = pooled_maps(models["head"])
        for name, model in models.items():
            cast_to_half(model, maps, fp32_tensors.get(name, ()))
    return models


def lower_backbone(backbone: ir.Model) -> ir.Model:
    """The graph to compile. This rewrites `backbone`."""
    join_shortcuts(backbone)
    # TensorRT lets only a cast read a uint8 input, so the image's shape is taken from its cast.
    for image in backbone.graph.inputs:
        if image.dtype == ir.DataType.UINT8:
            (cast,) = (reader for reader in image.consumers() if reader.op_type == "Cast")
            for reader, index in image.uses():
                if reader.op_type == "Shape":
                    reader.replace_input_with(index, cast.outputs[0])
    tidy(backbone)
    return backbone


def lower_head(head: ir.Model, route: str) -> list[ir.Model | Pooling]:
    """The graphs to compile and the kernel's launches between them, in order. This may rewrite `head`."""
    if route == KERNEL:
        return cut_at_poolings(head)
    if route == PLUGIN:
        use_plugin(head)
    else:
        use_standard_operators(head)
        weigh_by_sums(head)
    return [head]


def input_shapes(model: ir.Model, shape: Shape) -> dict[str, tuple[int, ...]]:
    """Each input's dimensions. Dynamic ones are named as `Shape`'s fields, over a stride: "height/8"."""

    def length(dim: int | ir.SymbolicDim) -> int:
        if isinstance(dim, int):
            return dim
        name, _, stride = str(dim.value).partition("/")
        return -(-getattr(shape, name) // int(stride or 1))

    return {name_of(value): tuple(map(length, value.shape or ())) for value in model.graph.inputs}
