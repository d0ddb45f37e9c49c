"""Adds parts to a graph that are written as functions in ONNX's text form."""

from collections.abc import Sequence

import numpy as np
import onnx.parser
import onnx_ir as ir

from .editing import add_weight

DOMAIN = "diffdet.cpu"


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
