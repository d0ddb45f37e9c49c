"""Adds nodes to a graph from templates, which are functions in ONNX's text form.

Several templates use a Scan to work through their rows in chunks. Their tensors' names call one iteration of the
Scan a `turn`, the number of iterations `turns`, and the number of rows in a chunk `each`.
"""

from collections.abc import Sequence

import numpy as np
import onnx.parser
import onnx_ir as ir

from .editing import add_weight

DOMAIN = "diffdet.cpu"
MAX_BOXES_PER_CHUNK = 16
_VALUES_IN_CACHE = 1 << 20

EQUAL_CHUNKS = """
    last = Sub(count, one)
    full_turns = Div(last, most)
    turns = Add(full_turns, one)
    fewer = Div(last, turns)
    each = Add(fewer, one)
    dealt_count = Mul(turns, each)
    first = Range(zero, dealt_count, each)
    second_axis = Constant<value_ints = [1]>()
    firsts = Unsqueeze(first, second_axis)
    within = Range(zero, each, one)
    dealt = Add(firsts, within)
    filled = Min(dealt, last)
"""
"""Nodes that divide `count` rows into equal chunks of at most `most` rows.

They also read the scalars `zero` and `one`. They compute the chunk size `each`, and `filled` (turns, each), which
holds the index of every row. The last index is repeated to pad the last chunk.
"""


def boxes_per_chunk(values_per_box: int) -> int:
    """Return how many boxes one iteration of a Scan can take while their values still fit in a CPU's cache."""
    return max(1, min(MAX_BOXES_PER_CHUNK, _VALUES_IN_CACHE // values_per_box))


def add_function_call(model: ir.Model, text: str, inputs: Sequence[ir.Value | np.ndarray], name: str) -> ir.Value:
    """Append a call of the function `text`, which reads "(inputs) => (output) { nodes }", and return its output.

    Arrays among the `inputs` become weights. Sort the graph afterwards if an earlier node reads the output.
    """
    operator = f"Part{len(model.functions)}"
    header = f'<domain: "{DOMAIN}", opset_import: ["": {model.opset_imports[""]}]> {operator}'
    function = ir.serde.deserialize_function(onnx.parser.parse_function(f"{header} {text}"))
    model.functions[function.identifier()] = function
    model.opset_imports[DOMAIN] = 1
    values = [
        add_weight(model.graph, f"{name}.{index}", value) if isinstance(value, np.ndarray) else value
        for index, value in enumerate(inputs)
    ]
    node = ir.node(operator, values, domain=DOMAIN, outputs=[ir.Value(name=name)], name=name)
    model.graph.append(node)
    return node.outputs[0]
