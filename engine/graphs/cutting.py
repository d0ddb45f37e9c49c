"""Cuts the head at each pooling, so that our kernel can run between engines that have no plugin."""

from collections.abc import Iterable

import onnx_ir as ir

from ...errors import DiffdetError
from .editing import inputs_of, name_of
from .plan import Filter, Pooling
from .pooling import pooling_nodes, spec_of


class _Piece:
    """The nodes between two poolings."""

    def __init__(self, outputs: Iterable[ir.Value]) -> None:
        self.outputs = [value for value in outputs if _is_computed(value)]
        self.inputs: list[ir.Value] = []


def _is_computed(value: ir.Value) -> bool:
    """Whether an engine makes it, and not the caller or the kernel."""
    producer = value.producer()
    return producer is not None and not producer.domain


def _per_box_nodes(graph: ir.Graph, poolings: list[ir.Node]) -> set[ir.Node]:
    """The nodes whose values follow from the state or from a pooling. Shapes, tables and weights do not."""
    values = {value for value in graph.inputs if value.name == "state"} | {node.outputs[0] for node in poolings}
    nodes = set()
    for node in graph:
        if node.op_type != "Shape" and not values.isdisjoint(node.inputs):
            nodes.add(node)
            values.update(node.outputs)
    return nodes


def _divide(graph: ir.Graph, poolings: list[ir.Node]) -> list[_Piece]:
    """Each node runs in the first piece that needs it, which is as late as it can.

    Run early, the dynamic weights would cross a cut, and they are the head's largest tensor. Per-box results are
    handed on to later pieces. The rest is small, and each piece works it out again, so shapes stay in their engine.
    """
    pieces = [*(_Piece(inputs_of(node)) for node in poolings), _Piece(graph.outputs)]
    per_box = _per_box_nodes(graph, poolings)
    homes: dict[ir.Node, _Piece] = {}
    for piece in pieces:
        waiting, seen = list(piece.outputs), set()
        while waiting:
            value = waiting.pop()
            if value in seen or value.is_initializer():
                continue
            seen.add(value)
            producer = value.producer()
            if producer is None or producer.domain:
                piece.inputs.append(value)
            elif producer in per_box and homes.setdefault(producer, piece) is not piece:
                piece.inputs.append(value)
                if value not in homes[producer].outputs:
                    homes[producer].outputs.append(value)
            else:
                waiting.extend(inputs_of(producer))
        piece.outputs = [value for value in piece.outputs if value not in piece.inputs]
    return pieces


def _name_dimensions(value: ir.Value) -> None:
    """Give a per-box tensor the dimension names from which an engine's profile is made."""
    if value.shape is None or len(value.shape) < 3 or not ir.Shape(value.shape[2:]).is_static():
        raise DiffdetError(f"cannot cut the head at {value.name}, which is not shaped (batch, boxes, ...); report this")
    value.shape = ir.Shape(["batch", "boxes", *value.shape[2:]])


def _extract(head: ir.Model, piece: _Piece) -> ir.Model:
    graph = ir.convenience.extract(head.graph, piece.inputs, piece.outputs)
    graph.opset_imports.clear()
    graph.opset_imports[""] = head.opset_imports[""]
    return ir.Model(graph, ir_version=head.ir_version)


def _launch_of(node: ir.Node) -> Pooling:
    spec, (boxes, *others) = spec_of(node), map(name_of, inputs_of(node))
    maps, fused = others[: len(spec.strides)], None
    if dynamic := node.attributes.get_int("dynamic"):
        narrow, widen, parameters = others[len(maps) :]
        fused = Filter(narrow, widen, parameters, dynamic)
    return Pooling(spec, boxes, tuple(maps), name_of(node.outputs[0]), fused)


def cut_at_poolings(head: ir.Model) -> list[ir.Model | Pooling]:
    """Graphs of standard operators, and between them the poolings. Tensors keep their names across the cuts."""
    poolings = pooling_nodes(head)
    pieces = _divide(head.graph, poolings)
    for value in (value for piece in pieces for value in piece.inputs if not value.is_graph_input()):
        _name_dimensions(value)
    plan: list[ir.Model | Pooling] = []
    for piece, node in zip(pieces, [*poolings, None], strict=True):
        if piece.outputs:
            plan.append(_extract(head, piece))
        if node is not None:
            plan.append(_launch_of(node))
    return plan
