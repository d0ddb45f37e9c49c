"""Lists the kernels that TensorRT-RTX would launch for a graph, and the bytes that each reads and writes.

Its engine inspector needs a GPU. Its builder does not, and logs the same list, so this module reads that log.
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
"""The compute capability that plans are made for. It is fixed, so that they are the same on every machine."""

_LAYER = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: (.*), Outputs: (.*?), TacticName: ", re.MULTILINE)
_TENSOR = re.compile(r"Dimensions: \[([\d,]*)\].*?Datatype: (\w+)")
_ACTIVATIONS = re.compile(r"^Total Activation Memory: (\d+)", re.MULTILINE)
_ITEM_BYTES = {"Bool": 1, "Int8": 1, "UInt8": 1, "Half": 2, "Float": 4, "Int32": 4, "Int64": 8, "Double": 8}
_NOT_KERNELS = {"signal", "wait", "shape_call"}  # events between streams, and work on the host


class Launch(NamedTuple):
    """One kernel of an engine, and the bytes that it moves."""

    name: str
    read: int  # the weights included
    written: int

    @property
    def bytes(self) -> int:
        return self.read + self.written


@dataclass(frozen=True)
class EnginePlan:
    """What one run of an engine launches, and the memory that it needs."""

    launches: list[Launch]
    scratch: int  # bytes of activation memory
    tensors: dict[str, int]  # the bytes of each input and output


@functools.cache
def planner() -> Library:
    """Return TensorRT-RTX, which makes the plans even where TensorRT is installed too."""
    if not installed("tensorrt_rtx"):
        raise DiffdetError(f"a plan needs TensorRT-RTX, though no GPU; run: {install_command('tensorrt-rtx')}")
    return Library(importlib.import_module("tensorrt_rtx"), rtx=True)


@functools.cache
def _recording_logger() -> Any:
    """Return a TensorRT logger that keeps its `messages`. TensorRT may hold on to it, so a process has only one."""
    base = planner().module.ILogger

    class RecordingLogger(base):  # type: ignore[misc, valid-type]
        def __init__(self) -> None:
            base.__init__(self)
            self.messages: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            self.messages.append(message)

    return RecordingLogger()


def _total_bytes(tensors: str) -> int:
    """Add up the sizes of a layer's inputs or outputs, given the log's text about them."""
    total = 0
    for dimensions, dtype in _TENSOR.findall(tensors):
        elements = math.prod(int(length) for length in re.findall(r"\d+", dimensions))
        total += elements * _ITEM_BYTES[dtype]
    return total


def inspect(model: ir.Model, shape: Shape) -> EnginePlan:
    """Compile a lowered graph for exactly this shape, with `build`'s flags, and return its plan. May modify `model`."""
    trt = planner()
    module = trt.module
    channels_last = drop_output_transposes(model)
    logger = _recording_logger()
    logger.messages.clear()
    builder = module.Builder(logger)
    network = builder.create_network(1 << int(module.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = module.OnnxParser(network, logger)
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

    log = "\n".join(logger.messages)
    layers, scratch = _LAYER.findall(log), _ACTIVATIONS.search(log)
    if not layers or not scratch:
        raise DiffdetError(f"{trt.name} did not log its plan as version 1.7 does; install that one")
    launches = [
        Launch(name, _total_bytes(read), _total_bytes(written))
        for name, kind, read, written in layers
        if kind not in _NOT_KERNELS
    ]
    sizes = {tensor.name: math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in (*inputs, *outputs)}
    return EnginePlan(launches, int(scratch[1]), sizes)
