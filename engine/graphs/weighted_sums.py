"""Rewrites fixed pooling so that a GPU never stores the cells that it gathers.

A bundle weights each bin's cells with a MatMul, which suits a CPU. TensorRT runs that as a separate kernel, so it
first writes out every gathered cell, which is 16 times the size of the RoIs. It can fuse a Mul and a ReduceSum
with the Gather.
"""

import numpy as np
import onnx_ir as ir

from .editing import add_node, add_weight, inputs_of, name_of, sort_and_prune
from .pooling import inlined_fixed_poolings


def use_weighted_sums(model: ir.Model) -> None:
    """Replace the MatMul of each inlined fixed pooling by a Mul and a ReduceSum, in place.

    The sums keep the maps' type, since a cast after them would be one more kernel. A bin's weights add up to 1 at
    most, so FP16 cannot overflow.
    """
    graph = model.graph
    for pooling in inlined_fixed_poolings(graph):
        weights, cells = inputs_of(pooling.product)
        pooled = pooling.product.outputs[0]
        name = name_of(pooled)
        column = add_node(graph, "Transpose", [weights], f"{name}.weights", perm=[0, 2, 1])
        weighted = add_node(graph, "Mul", [column, cells], f"{name}.weighed")
        taps_axis = add_weight(graph, f"{name}.taps", np.array([1]))
        pooled.replace_all_uses_with(add_node(graph, "ReduceSum", [weighted, taps_axis], f"{name}.sum"))
    sort_and_prune(model)
