"""Which of a graph's nodes may run in INT8, and the blocks in which they are kept or given up together."""

import re
from collections import defaultdict
from collections.abc import Collection

import onnx

from ..engine import half

_NARROWEST = 16  # a layer with fewer outputs makes box deltas or class scores, and holds little of the arithmetic
_BLOCK = re.compile(r"owner\.(?:pyramid\.)?(?:body\.)?(stages\.\d+\.[a-z]+|.*?\.\d+|[^.]+)")


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


class Layers:
    """One graph, with FP32 weights. Nodes are known by their first output."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name, self.model = name, half.load(content)
        graph = self.model.graph
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.makers = {output: node for node in graph.node for output in node.output}
        self.users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for tensor in node.input:
                self.users[tensor].append(node)
        self.products = [node for node in graph.node if node.op_type in half.LAYERS]
        self.blocks: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        block = name
        for node in filter(self._can_quantise, self.products):
            # A matrix may have lost its module's name in export, but the bias or norm after it has not.
            near = (tensor for own in (node, *self.users[node.output[0]]) for tensor in own.input)
            block = next((f"{name}/{found[1]}" for tensor in near if (found := _BLOCK.match(tensor))), block)
            self.blocks[block].append(node)

    def _can_quantise(self, node: onnx.NodeProto) -> bool:
        """Products of two activations and grouped convolutions are bound by memory, and sensitive."""
        if node.input[0] in self.weights or node.input[1] not in self.weights or _attribute(node, "group", 1) > 1:
            return False
        shape = self.weights[node.input[1]].dims
        if node.op_type != "Conv" and len(shape) != 2:
            return False
        return shape[0 if node.op_type == "Conv" or _attribute(node, "transB", 0) else 1] >= _NARROWEST

    def chosen(self, kept: Collection[str] = ()) -> list[onnx.NodeProto]:
        """The layers of all blocks but those `kept` in floating point."""
        return [node for block, nodes in self.blocks.items() if block not in kept for node in nodes]

    def sole_user(self, node: onnx.NodeProto, *kinds: str) -> onnx.NodeProto | None:
        users = [user for user in self.users[node.output[0]] if user.op_type != "Shape"]
        exposed = any(output.name == node.output[0] for output in self.model.graph.output)
        return users[0] if len(users) == 1 and users[0].op_type in kinds and not exposed else None

    def residuals(self, layers: list[onnx.NodeProto]) -> list[tuple[onnx.NodeProto, str]]:
        """Each sum of one of these convolutions and another map, with that other map."""
        found: dict[str, tuple[onnx.NodeProto, str]] = {}
        for conv in (node for node in layers if node.op_type == "Conv"):
            if add := self.sole_user(conv, "Add"):
                other = add.input[add.input[0] == conv.output[0]]
                if other not in self.weights and (add.output[0] not in found or other == add.input[1]):
                    found[add.output[0]] = add, other
        return list(found.values())

    def integer_chain(self, layers: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
        """The convolutions, with the sums, ReLUs and pools after them: a CPU keeps all their results in 8 bits."""
        chain = [node for node in layers if node.op_type == "Conv"] + [add for add, _ in self.residuals(layers)]
        for node in chain:
            if follower := self.sole_user(node, "Relu", "MaxPool"):
                chain.append(follower)
        return chain

    def ranged(self) -> list[str]:
        """The tensors that some placement quantises."""
        layers = self.chosen()
        tensors = [node.input[0] for node in layers] + [other for _, other in self.residuals(layers)]
        return sorted({*tensors, *(node.output[0] for node in self.integer_chain(layers))})
