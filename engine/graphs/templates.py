"""Adds parts to a graph that are written as functions in ONNX's text form."""

from collections.abc import Sequence

import numpy as np
import onnx.parser
import onnx_ir as ir

from .editing import add_weight

DOMAIN = "diffdet.cpu"

EQUAL_TURNS = """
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
"""Nodes that deal `count` rows into equal turns of a Scan, each of `most` rows at most.

They also read the scalars `zero` and `one`. They give `each`, and `filled` (turns, each): the index of every row,
with the last one repeated to fill up the last turn.
"""


def call(model: ir.Model, text: str, inputs: Sequence[ir.Value | np.ndarray], name: str) -> ir.Value:
    """Append a call of the function `text`, which is "(inputs) => (output) { nodes }", and return its output.

    Arrays become weights. Call `tidy` if an earlier node is to read the output.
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


def sole_reader(value: ir.Value, *operators: str) -> ir.Node | None:
    """The one node that reads a tensor's values, if it is one of `operators`."""
    readers = [reader for reader in value.consumers() if reader.op_type != "Shape"]
    if len(readers) == 1 and readers[0].op_type in operators and not value.is_graph_output():
        return readers[0]
    return None
