"""The kernels that TensorRT-RTX would launch for a graph, and the bytes that each reads and writes.

Its engine inspector needs a GPU, but its builder does not, and logs the same list.
"""

import functools
import importlib
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from ....errors import DiffdetError, install_command, installed
from ...graphs.editing import serialise
from ...graphs.layout import drop_output_transposes
from ...graphs.lowering import input_shapes
from ..interface import Shape
from .library import Library

CAPABILITY = 89
"""Plans are made for one kind of GPU, so that they are the same on every machine."""

_LAYER = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: (.*), Outputs: (.*?), TacticName: ", re.MULTILINE)
_TENSOR = re.compile(r"Dimensions: \[([\d,]*)\].*?Datatype: (\w+)")
_ACTIVATIONS = re.compile(r"^Total Activation Memory: (\d+)", re.MULTILINE)
_ITEM_BYTES = {"Bool": 1, "Int8": 1, "UInt8": 1, "Half": 2, "Float": 4, "Int32": 4, "Int64": 8, "Double": 8}
_NOT_KERNELS = {"signal", "wait", "shape_call"}  # events between streams, and work on the host


class Launch(NamedTuple):
    name: str
    read: int  # bytes, with the weights
    written: int

    @property
    def bytes(self) -> int:
        return self.read + self.written


@dataclass(frozen=True)
class EnginePlan:
    launches: list[Launch]
    scratch: int  # bytes
    tensors: dict[str, int]  # the bytes of each input and output


@functools.cache
def planner() -> Library:
    """TensorRT-RTX, also where TensorRT is installed beside it."""
    if not installed("tensorrt_rtx"):
        raise DiffdetError(f"a plan needs TensorRT-RTX, though no GPU; run: {install_command('tensorrt-rtx')}")
    return Library(importlib.import_module("tensorrt_rtx"), rtx=True)


@functools.cache
def _recorder() -> Any:
    """A logger that keeps its messages. TensorRT may hold on to it, so there is one for the process."""
    base = planner().module.ILogger

    class Recorder(base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            self.messages: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            self.messages.append(message)

    return Recorder()


def _bytes_of(tensors: str) -> int:
    found = _TENSOR.findall(tensors)
    return sum(_ITEM_BYTES[kind] * math.prod(map(int, re.findall(r"\d+", dims))) for dims, kind in found)


def inspect(model: ir.Model, shape: Shape) -> EnginePlan:
    """Compile a lowered graph for just this shape, as the builder would compile it. This may rewrite `model`."""
    trt, recorder = planner(), _recorder()
    module, channels_last = trt.module, drop_output_transposes(model)
    recorder.messages.clear()
    builder = module.Builder(recorder)
    network = builder.create_network(1 << int(module.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = module.OnnxParser(network, recorder)
    if not parser.parse(serialise(model)):
        raise DiffdetError(f"{trt.name} cannot parse a graph ({parser.get_error(0).desc()}); report this")
    trt.store_channels_last(network, channels_last)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    shapes = input_shapes(model, shape)
    for tensor in inputs:
        tensor.shape = shapes[tensor.name]

    config = builder.create_builder_config()
    trt.set_flags(config)
    config.profiling_verbosity = module.ProfilingVerbosity.DETAILED
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(module.ComputeCapability, f"SM{CAPABILITY}"), 0)
    if builder.build_serialized_network(network, config) is None:
        raise DiffdetError(f"{trt.name} could not build the engine; try a smaller size or fewer boxes")

    log = "\n".join(recorder.messages)
    layers, scratch = _LAYER.findall(log), _ACTIVATIONS.search(log)
    if not layers or not scratch:
        raise DiffdetError(f"{trt.name} did not log its plan as version 1.7 does; install that one")
    launches = [
        Launch(name, _bytes_of(read), _bytes_of(written))
        for name, kind, read, written in layers
        if kind not in _NOT_KERNELS
    ]
    sizes = {tensor.name: math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in (*inputs, *outputs)}
    return EnginePlan(launches, int(scratch[1]), sizes)
