"""Cuts the head at each pooling, so that the pooling can run outside the runtime that runs the rest."""

from collections.abc import Iterable

import onnx_ir as ir

from ...errors import DiffdetError
from .editing import inputs_of, name_of
from .plan import Filter, Pooling
from .pooling import pooling_nodes, spec_of


class _Segment:
    """The inputs and outputs of the part of the head that lies between two poolings."""

    def __init__(self, outputs: Iterable[ir.Value]) -> None:
        self.outputs = [value for value in outputs if _is_computed(value)]
        self.inputs: list[ir.Value] = []


def _is_computed(value: ir.Value) -> bool:
    """Return whether a standard operator computes this tensor, as opposed to the caller or a pooling."""
    producer = value.producer()
    return producer is not None and not producer.domain


def _per_box_nodes(graph: ir.Graph, poolings: list[ir.Node]) -> set[ir.Node]:
    """Return the nodes whose values depend on the DDIM state or on a pooling. Shapes, tables and weights do not."""
    values = {value for value in graph.inputs if value.name == "state"} | {node.outputs[0] for node in poolings}
    nodes = set()
    for node in graph:
        if node.op_type != "Shape" and not values.isdisjoint(node.inputs):
            nodes.add(node)
            values.update(node.outputs)
    return nodes


def _partition(graph: ir.Graph, poolings: list[ir.Node]) -> list[_Segment]:
    """Return the segment before each pooling, and the one after the last. Each node runs as late as it can.

    If they ran early, the dynamic weights would cross a cut, and they are the head's largest tensor. Per-box results
    are passed on to later segments. The rest is small, and each segment computes it again, so that no shape has to
    pass from one engine to another.
    """
    segments = [_Segment(inputs_of(node)) for node in poolings]
    segments.append(_Segment(graph.outputs))
    per_box = _per_box_nodes(graph, poolings)
    computed_in: dict[ir.Node, _Segment] = {}
    for segment in segments:
        waiting, seen = list(segment.outputs), set()
        while waiting:
            value = waiting.pop()
            if value in seen or value.is_initializer():
                continue
            seen.add(value)
            producer = value.producer()
            if producer is None or producer.domain:
                segment.inputs.append(value)
            elif producer in computed_in and computed_in[producer] is not segment:
                segment.inputs.append(value)
                if value not in computed_in[producer].outputs:
                    computed_in[producer].outputs.append(value)
            else:
                if producer in per_box:
                    computed_in[producer] = segment
                waiting.extend(inputs_of(producer))
        segment.outputs = [value for value in segment.outputs if value not in segment.inputs]
    return segments


def _name_dimensions(value: ir.Value) -> None:
    """Give a per-box tensor the dimension names from which an engine's profile is made."""
    if value.shape is None or len(value.shape) < 3 or not ir.Shape(value.shape[2:]).is_static():
        raise DiffdetError(f"cannot cut the head at {value.name}, which is not shaped (batch, boxes, ...); report this")
    value.shape = ir.Shape(["batch", "boxes", *value.shape[2:]])


def _extract(head: ir.Model, segment: _Segment) -> ir.Model:
    graph = ir.convenience.extract(head.graph, segment.inputs, segment.outputs)
    graph.opset_imports.clear()
    graph.opset_imports[""] = head.opset_imports[""]
    return ir.Model(graph, ir_version=head.ir_version)


def _launch_of(node: ir.Node) -> Pooling:
    """Describe the kernel launch that replaces a pooling node."""
    spec = spec_of(node)
    boxes, *others = map(name_of, inputs_of(node))
    maps = others[: len(spec.strides)]
    dynamic = node.attributes.get_int("dynamic")
    fused = None
    if dynamic:
        narrow, widen, parameters = others[len(maps) :]
        fused = Filter(narrow, widen, parameters, dynamic)
    return Pooling(spec, boxes, tuple(maps), name_of(node.outputs[0]), fused)


def cut_at_poolings(head: ir.Model) -> list[ir.Model | Pooling]:
    """Return graphs of standard operators and the poolings between them, in running order.

    Tensors keep their names across the cuts.
    """
    poolings = pooling_nodes(head)
    segments = _partition(head.graph, poolings)
    for segment in segments:
        for value in segment.inputs:
            if not value.is_graph_input():
                _name_dimensions(value)
    plan: list[ir.Model | Pooling] = []
    for segment, node in zip(segments, [*poolings, None], strict=True):
        if segment.outputs:
            plan.append(_extract(head, segment))
        if node is not None:
            plan.append(_launch_of(node))
    return plan
