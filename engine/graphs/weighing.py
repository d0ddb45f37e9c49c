"""The form of fixed pooling in which a GPU never stores the cells that it gathers.

A bundle weighs each bin's cells with a MatMul, which suits a CPU. TensorRT runs that as a kernel of its own, so it
first writes out every gathered cell: 16 times the size of the RoIs. A Mul and a ReduceSum it fuses with the Gather.
"""

import numpy as np
import onnx_ir as ir

from .editing import add_node, add_weight, inputs_of, name_of, tidy


def _is_cast_of(value: ir.Value, operator: str) -> bool:
    """Only a pooling's body has a CastLike, which gives both factors of its product the maps' type."""
    cast = value.producer()
    if cast is None or cast.op_type != "CastLike":
        return False
    source = inputs_of(cast)[0].producer()
    return source is not None and source.op_type == operator


def weigh_by_sums(model: ir.Model) -> None:
    """Rewrite the inlined poolings, in place.

    The sums keep the maps' type, since a cast after them would be one more kernel. A bin's weights add up to 1 at
    most, so FP16 cannot overflow.
    """
    graph = model.graph
    for node in [node for node in graph if node.op_type == "MatMul"]:
        weights, cells = inputs_of(node)  # (bins, 1, taps) and (bins, taps, channels)
        # Adaptive pooling's weights have a row for each bin of a box, and its product stays a MatMul.
        if not (_is_cast_of(weights, "Unsqueeze") and _is_cast_of(cells, "Gather")):
            continue
        name = name_of(node.outputs[0])
        column = add_node(graph, "Transpose", [weights], f"{name}.weights", perm=[0, 2, 1])
        weighed = add_node(graph, "Mul", [column, cells], f"{name}.weighed")
        total = add_node(graph, "ReduceSum", [weighed, add_weight(graph, f"{name}.taps", np.array([1]))], f"{name}.sum")
        node.outputs[0].replace_all_uses_with(total)
    tidy(model)
