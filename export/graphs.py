"""The backbone and head graphs."""

import onnx
import torch
from onnx import helper
from torch import Tensor

from ..engine.half import narrow
from ..engine.sampling import Step
from ..errors import DiffdetError
from ..models.base import Model
from .functions import attach_bodies
from .operators import unsupported
from .tracing import Axes, trace

_BATCH = {0: "batch"}
_BOXES = {0: "batch", 1: "boxes"}


def _store_as_half(graph: onnx.GraphProto) -> None:
    """Keep matrices and filters in FP16, behind a Cast that runtimes fold when they load the graph."""
    weights = {node.input[1] for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")}
    for tensor in (tensor for tensor in graph.initializer if tensor.name in weights):
        cast = helper.make_node("Cast", [f"{tensor.name}.stored"], [tensor.name], to=onnx.TensorProto.FLOAT)
        tensor.CopyFrom(narrow(tensor, cast.input[0]))
        graph.node.insert(0, cast)


def _finish(model: onnx.ModelProto, half_weights: bool) -> bytes:
    used = {name for node in model.graph.node for name in node.input}
    for unused in [tensor for tensor in model.graph.input if tensor.name not in used]:
        model.graph.input.remove(unused)
    if strangers := unsupported(model):
        raise DiffdetError(
            f"the model needs {', '.join(strangers)}, which TensorRT 10.3 may lack; use another backbone"
        )
    if half_weights:
        _store_as_half(model.graph)
    onnx.checker.check_model(model)
    return model.SerializeToString()


def _example() -> tuple[Tensor, Tensor]:
    """An image and its size. No dimension is 1 or equals another, so none is taken for a constant."""
    return torch.zeros(2, 256, 320, 3, dtype=torch.uint8), torch.full((2, 2), 250.0)


def export_backbone(model: Model, half_weights: bool = False) -> bytes:
    image, size = _example()
    inputs = {"image": (image, {0: "batch", 1: "height", 2: "width"}), "size": (size, _BATCH)}
    graph = trace(
        lambda image, size: tuple(model.encode(image, size).values()), inputs, list(model.encode(image, size)), model
    )
    return _finish(graph, half_weights)


def export_head(model: Model, half_weights: bool = False) -> bytes:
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
        outputs = model.step(dict(zip(inputs, tensors, strict=True)), tensors[-3], tensors[-2], tensors[-1])
        return [output + 0.0 if output is tensors[-2] else output for output in outputs]  # an output cannot be an input

    head = trace(step, inputs, Step._fields, model)
    attach_bodies(head, model.spec.stage.width)
    return _finish(head, half_weights)


def export_graphs(model: Model, half_weights: bool = False) -> tuple[bytes, bytes]:
    """The graphs of a model in eval mode."""
    return export_backbone(model, half_weights), export_head(model, half_weights)
