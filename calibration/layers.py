"""Which of a graph's nodes may run in INT8, and the blocks in which they are kept or given up together."""

import re
from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir

from ..engine.graphs.editing import array_of, inputs_of, load, name_of
from ..engine.graphs.half import LAYERS

_NARROWEST = 16  # a layer with fewer outputs makes box deltas or class scores, and holds little of the arithmetic
_MODULE = re.compile(r"owner\.(?:pyramid\.)?(?:body\.)?(stages\.\d+\.[a-z]+|.*?\.\d+|[^.]+)")
"""A block is named after the PyTorch module that its weights came from."""


def result_of(node: ir.Node) -> str:
    """The name of a node's first output, by which it is known in copies of its graph too."""
    return name_of(node.outputs[0])


def _can_quantise(node: ir.Node) -> bool:
    """Products of two activations and grouped convolutions are bound by memory, and sensitive."""
    activation, weight = inputs_of(node)[:2]
    if activation.is_initializer() or not weight.is_initializer() or node.attributes.get_int("group", 1) > 1:
        return False
    shape = array_of(weight).shape
    if node.op_type != "Conv" and len(shape) != 2:
        return False
    outputs_first = node.op_type == "Conv" or node.attributes.get_int("transB") == 1
    return shape[0 if outputs_first else 1] >= _NARROWEST


def _sole_reader(node: ir.Node, *operators: str) -> ir.Node | None:
    readers = [reader for reader in node.outputs[0].consumers() if reader.op_type != "Shape"]
    if len(readers) == 1 and readers[0].op_type in operators and not node.outputs[0].is_graph_output():
        return readers[0]
    return None


def residuals(layers: list[ir.Node]) -> dict[ir.Node, ir.Value]:
    """Each sum of one of these convolutions and another map, with that other map."""
    found: dict[ir.Node, ir.Value] = {}
    for conv in (node for node in layers if node.op_type == "Conv"):
        if add := _sole_reader(conv, "Add"):
            first, second = inputs_of(add)
            other = second if first is conv.outputs[0] else first
            if not other.is_initializer() and (add not in found or other is second):
                found[add] = other
    return found


def integer_chain(layers: list[ir.Node]) -> list[ir.Node]:
    """The convolutions, with the sums, ReLUs and pools after them: a CPU keeps all their results in 8 bits."""
    chain = [*(node for node in layers if node.op_type == "Conv"), *residuals(layers)]
    for node in chain:
        if follower := _sole_reader(node, "Relu", "MaxPool"):
            chain.append(follower)
    return chain


class Layers:
    """One graph, with FP32 weights."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name, self.model = name, load(content)
        self.products = [node for node in self.model.graph if node.op_type in LAYERS]
        self.blocks: dict[str, list[ir.Node]] = defaultdict(list)
        block = name
        for node in filter(_can_quantise, self.products):
            # A matrix may have lost its module's name in export, but the bias or norm after it has not.
            near = (name_of(value) for own in (node, *node.outputs[0].consumers()) for value in inputs_of(own))
            block = next((f"{name}/{found[1]}" for tensor in near if (found := _MODULE.match(tensor))), block)
            self.blocks[block].append(node)

    def chosen(self, kept: Collection[str] = ()) -> list[ir.Node]:
        """The layers of all blocks but those `kept` in floating point."""
        return [node for block, nodes in self.blocks.items() if block not in kept for node in nodes]

    def touched_by(self, block: str) -> set[str]:
        """The tensors that a block's layers and their sums read or write."""
        nodes = [*self.blocks[block], *residuals(self.blocks[block])]
        return {name_of(value) for node in nodes for value in (*inputs_of(node), *node.outputs)}

    def ranged(self) -> list[str]:
        """The tensors that some placement quantises."""
        layers = self.chosen()
        inputs = [*(inputs_of(node)[0] for node in layers), *residuals(layers).values()]
        return sorted({*map(name_of, inputs), *map(result_of, integer_chain(layers))})
