"""Exports a model's backbone and head as ONNX graphs."""

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from ..engine.backends.interface import Step
from ..engine.graphs.editing import FLOAT, add_cast, inputs_of, name_of, serialise, sort_and_prune
from ..engine.graphs.half import LAYERS, half_weight
from ..engine.graphs.products import split_products
from ..errors import DiffdetError
from ..models.base import Model
from .operators import unsupported
from .roi_align.functions import attach_bodies
from .tracing import Axes, trace

_BATCH = {0: "batch"}
_BOXES = {0: "batch", 1: "boxes"}


def _store_as_half(model: ir.Model) -> None:
    """Keep matrices and filters in FP16, behind a Cast that runtimes fold when they load the graph."""
    graph = model.graph
    for weight in dict.fromkeys(inputs_of(node)[1] for node in graph if node.op_type in LAYERS):
        if weight.is_initializer():
            name = name_of(weight)
            stored = half_weight(graph, weight, f"{name}.stored")
            del graph.initializers[name]
            weight.replace_all_uses_with(add_cast(graph, stored, FLOAT, name))
    sort_and_prune(model)


def _finish(model: onnx.ModelProto, half_weights: bool) -> bytes:
    """Drop unused inputs, check the operators, apply the rewrites that are stored, and return the serialised graph."""
    used = {name for node in model.graph.node for name in node.input}
    for unused in [tensor for tensor in model.graph.input if tensor.name not in used]:
        model.graph.input.remove(unused)
    operators = unsupported(model)
    if operators:
        raise DiffdetError(
            f"the model needs {', '.join(operators)}, which TensorRT 10.3 may lack; use another backbone"
        )
    edited = ir.from_proto(model)
    split_products(edited)
    if half_weights:
        _store_as_half(edited)
    content = serialise(edited)
    onnx.checker.check_model(content)
    return content


def _example() -> tuple[Tensor, Tensor]:
    """Return an example batch and its sizes. No axis is 1 or equals another, so tracing takes none for a constant."""
    return torch.zeros(2, 256, 320, 3, dtype=torch.uint8), torch.full((2, 2), 250.0)


def export_backbone(model: Model, half_weights: bool = False) -> bytes:
    """Return the backbone's graph, which takes `image` (batch, height, width, 3) and `size` (batch, 2)."""
    image, size = _example()
    inputs = {"image": (image, {0: "batch", 1: "height", 2: "width"}), "size": (size, _BATCH)}
    outputs = list(model.encode(image, size))
    graph = trace(lambda image, size: tuple(model.encode(image, size).values()), inputs, outputs, model)
    return _finish(graph, half_weights)


def export_head(model: Model, half_weights: bool = False) -> bytes:
    """Return the head's graph, which takes the backbone's outputs and runs one whole DDIM step."""
    image, size = _example()
    features = model.encode(image, size)
    inputs: dict[str, tuple[Tensor, Axes]] = {name: (tensor.contiguous(), _BATCH) for name, tensor in features.items()}
    for name, stride in zip(model.levels, model.spec.pool.strides, strict=True):
        inputs[name] = inputs[name][0], {0: "batch", 1: f"height/{stride}", 2: f"width/{stride}"}
    state, noise = (torch.ones(2, 11, *model.state_shape) for _ in range(2))
    inputs |= {
        "size": (size, _BATCH),
        "state": (state, _BOXES),
        "noise": (noise, _BOXES),
        "coefficients": (torch.ones(4), {}),
    }

    def step(*tensors: Tensor) -> list[Tensor]:
        named = dict(zip(inputs, tensors, strict=True))
        outputs = model.step(named, named["state"], named["noise"], named["coefficients"])
        # A model may return the noise as its next state, but an input of a graph cannot also be its output.
        return [output + 0.0 if output is named["noise"] else output for output in outputs]

    head = trace(step, inputs, Step._fields, model)
    attach_bodies(head, model.spec.stage.width)
    return _finish(head, half_weights)


def export_graphs(model: Model, half_weights: bool = False) -> dict[str, bytes]:
    """Return both serialised graphs of a model in eval mode, by name."""
    return {"backbone": export_backbone(model, half_weights), "head": export_head(model, half_weights)}
