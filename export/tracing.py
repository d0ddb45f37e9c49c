"""Traces a PyTorch function into a simplified ONNX graph with named dynamic dimensions."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence

import onnx
import onnxscript.optimizer
import onnxsim
import torch
from onnx import inliner
from torch import Tensor, nn
from torch.export import Dim

OPSET = 18
IR_VERSION = 10  # the newest that ONNX Runtime 1.19 reads
Axes = Mapping[int, str]
"""The name of each dynamic axis of a tensor, by its index."""
_Outputs = Tensor | Sequence[Tensor]


class _FunctionModule(nn.Module):
    """Wraps a function for the exporter. Holding the `owner` makes its parameters the graph's weights."""

    def __init__(self, function: Callable[..., _Outputs], owner: nn.Module | None) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, tensors: list[Tensor]) -> _Outputs:
        return self.function(*tensors)


def trace(
    function: Callable[..., _Outputs],
    inputs: Mapping[str, tuple[Tensor, Axes]],
    outputs: Sequence[str],
    owner: nn.Module | None = None,
) -> onnx.ModelProto:
    """Return the ONNX graph of `function`.

    Args:
        function: takes the input tensors in order, and returns the outputs.
        inputs: for each input's name, an example tensor and its dynamic axes.
        outputs: the names of the outputs.
        owner: the module that holds the weights which `function` uses.
    """
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # about the exporter's own internals
            program = torch.onnx.export(
                _FunctionModule(function, owner).eval(),
                ([example for example, _ in inputs.values()],),
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=([dict.fromkeys(axes, Dim.DYNAMIC) or None for _, axes in inputs.values()],),
                opset_version=OPSET,
                dynamo=True,
                optimize=False,  # onnxscript 0.7's rewriter can give two constants one name
                verbose=False,
            )
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    onnxscript.optimizer.fold_constants(program.model, onnx_shape_inference=False)  # also removes sequences
    onnxscript.optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    model.ir_version = IR_VERSION
    graph = model.graph
    # The exporter's notes hold stack traces, and with them the paths of the machine that ran it.
    for part in (model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]  # type: ignore[attr-defined]
    del graph.value_info[:]
    for tensor in graph.input:
        for axis, name in inputs[tensor.name][1].items():
            tensor.type.tensor_type.shape.dim[axis].dim_param = name
    for tensor in graph.output:
        for dim in tensor.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.Clear()
    return onnxsim.simplify(inliner.inline_local_functions(model))[0]
