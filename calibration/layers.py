"""Finds the layers of a graph that may run in INT8, and groups them into blocks that share a precision."""

import re
from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir

from ..engine.graphs.editing import array_of, inputs_of, load, name_of
from ..engine.graphs.half import LAYERS

_MIN_CHANNELS = 16  # a layer with fewer outputs makes box deltas or class scores, and does little of the arithmetic
_MODULE = re.compile(r"owner\.(?:pyramid\.)?(?:body\.)?(stages\.\d+\.[a-z]+|.*?\.\d+|[^.]+)")
"""A block is named after the PyTorch module that its weights came from."""


def output_name(node: ir.Node) -> str:
    """Return the name of a node's first output, which also identifies the node in copies of its graph."""
    return name_of(node.outputs[0])


def _can_quantise(node: ir.Node) -> bool:
    """Return whether a convolution or matrix product should run in INT8.

    Products of two activations and grouped convolutions should not: they are bound by memory, and sensitive.
    """
    activation, weight = inputs_of(node)[:2]
    if activation.is_initializer() or not weight.is_initializer() or node.attributes.get_int("group", 1) > 1:
        return False
    shape = array_of(weight).shape
    if node.op_type != "Conv" and len(shape) != 2:
        return False
    outputs_first = node.op_type == "Conv" or node.attributes.get_int("transB") == 1
    return shape[0 if outputs_first else 1] >= _MIN_CHANNELS


def _sole_reader(node: ir.Node, *operators: str) -> ir.Node | None:
    """Return the node that reads this node's output, if it is the only one and is one of the `operators`."""
    readers = [reader for reader in node.outputs[0].consumers() if reader.op_type != "Shape"]
    if len(readers) == 1 and readers[0].op_type in operators and not node.outputs[0].is_graph_output():
        return readers[0]
    return None


def residuals(layers: list[ir.Node]) -> dict[ir.Node, ir.Value]:
    """Return each Add of one of these convolutions and another feature map, with that other map: the shortcut."""
    shortcuts: dict[ir.Node, ir.Value] = {}
    for layer in layers:
        add = _sole_reader(layer, "Add") if layer.op_type == "Conv" else None
        if add is None:
            continue
        first, second = inputs_of(add)
        other = second if first is layer.outputs[0] else first
        # Where two of the convolutions meet, the second is the shortcut.
        if not other.is_initializer() and (add not in shortcuts or other is second):
            shortcuts[add] = other
    return shortcuts


def integer_chain(layers: list[ir.Node]) -> list[ir.Node]:
    """Return the convolutions, and the sums, ReLUs and pools after them. A CPU keeps all their outputs in 8 bits."""
    chain = [node for node in layers if node.op_type == "Conv"]
    chain.extend(residuals(layers))
    for node in chain:  # this also visits the nodes that it appends
        if follower := _sole_reader(node, "Relu", "MaxPool"):
            chain.append(follower)
    return chain


def _module_of(layer: ir.Node) -> str | None:
    """Return the PyTorch module that a layer came from, if a weight's name tells.

    A matrix may have lost its module's name in export, but the bias or norm after it has not.
    """
    for node in (layer, *layer.outputs[0].consumers()):
        for value in inputs_of(node):
            if match := _MODULE.match(name_of(value)):
                return match[1]
    return None


class Layers:
    """One FP32 graph with its convolutions and matrix products, and the quantisable ones grouped by block."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name, self.model = name, load(content)
        self.products = [node for node in self.model.graph if node.op_type in LAYERS]
        self.blocks: dict[str, list[ir.Node]] = defaultdict(list)
        block = name
        for node in filter(_can_quantise, self.products):
            module = _module_of(node)
            if module is not None:  # otherwise the layer joins the block of the one before it
                block = f"{name}/{module}"
            self.blocks[block].append(node)

    def int8_layers(self, kept: Collection[str] = ()) -> list[ir.Node]:
        """Return the layers of all blocks except those that are `kept` in floating point."""
        return [node for block, nodes in self.blocks.items() if block not in kept for node in nodes]

    def touched_by(self, block: str) -> set[str]:
        """Return the names of the tensors that a block's layers and residual sums read or write."""
        nodes = [*self.blocks[block], *residuals(self.blocks[block])]
        return {name_of(value) for node in nodes for value in (*inputs_of(node), *node.outputs)}

    def tensors_with_ranges(self) -> list[str]:
        """Return the names of the activations that are quantised for TensorRT or for a CPU, and so need a range."""
        layers = self.int8_layers()
        names = {name_of(inputs_of(layer)[0]) for layer in layers}
        names.update(name_of(shortcut) for shortcut in residuals(layers).values())
        names.update(output_name(node) for node in integer_chain(layers))
        return sorted(names)
