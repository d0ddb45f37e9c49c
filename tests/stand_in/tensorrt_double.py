"""A test double of TensorRT's builder and runtime, which need a GPU. It is no evidence that an engine ran.

An "engine" is the lowered ONNX graph on ONNX Runtime, enqueued on the stand-in's stream as a host function. The
double enforces what TensorRT documents: shapes within the profile, one enqueue before a capture, and no change to
a context that has been captured.
"""

import ctypes
import enum
import json
import traceback
import weakref
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime
from diffdet.engine.backends.interface import Shape
from diffdet.engine.backends.tensorrt import builder, execution, library, runner, store
from diffdet.engine.graphs.editing import parse, serialise
from diffdet.engine.graphs.half import round_each_node
from diffdet.engine.graphs.layout import drop_output_transposes
from diffdet.engine.graphs.lowering import input_shapes
from stand_in.libraries import driver

HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
errors = []
"""What was raised inside the stream, where nobody could catch it."""


class TensorIOMode(enum.Enum):
    INPUT, OUTPUT = 1, 2


class DataType(enum.Enum):
    FLOAT, HALF, UINT8 = np.float32, np.float16, np.uint8


class TensorFormat(enum.Enum):
    LINEAR, HWC = 0, 8


def view(address, shape, dtype=np.uint8):
    """Device memory as an array."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    assert driver().stand_in_holds(address, size), "not in device memory"
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def compile_graph_double(model, profile):
    assert not any(node.domain for node in model.graph), "no runtime here has the plugin"
    channels_last = sorted(drop_output_transposes(model))
    round_each_node(model)  # as FP16 kernels would
    return json.dumps([*profile, channels_last]).encode() + b"\n" + serialise(model)


class EngineDouble:
    device_memory_size_v2 = 1024

    def __init__(self, plan):
        header, _, graph = plan.partition(b"\n")
        batch, boxes, size, self._channels_last = json.loads(header)
        model = parse(graph)
        self._largest = input_shapes(model, Shape(batch, size, size, boxes))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level, options.enable_mem_pattern = 1, 3, False
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session = onnxruntime.InferenceSession(graph, options)
        # Outputs first: nothing promises an order.
        tensors: list[ir.Value] = [*model.graph.outputs, *model.graph.inputs]
        self._types = {tensor.name: tensor.dtype.numpy() for tensor in tensors}
        self.num_io_tensors = len(tensors)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._largest else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return DataType(self._types[name].type)

    def get_tensor_format(self, name):
        return TensorFormat.HWC if name in self._channels_last else TensorFormat.LINEAR

    def create_runtime_config(self):
        return RuntimeConfigDouble()

    def create_execution_context(self, strategy_or_config):
        assert not driver().stand_in_is_capturing()
        driver().stand_in_note(b"context")
        return ContextDouble(self)


class RuntimeCacheDouble:
    """Counts the processes and detectors that it has come through."""

    def __init__(self):
        self._lives = 1

    def deserialize(self, blob):
        self._lives += int(blob)
        return True

    def serialize(self):
        return memoryview(str(self._lives).encode())


class RuntimeConfigDouble:
    dynamic_shapes_kernel_specialization_strategy = None

    def set_execution_context_allocation_strategy(self, strategy):
        assert strategy == 2

    def create_runtime_cache(self):
        driver().stand_in_note(b"runtime-cache")
        return RuntimeCacheDouble()

    def set_runtime_cache(self, cache):
        return isinstance(cache, RuntimeCacheDouble)


_CONTEXTS = weakref.WeakValueDictionary()


@HostFunction
def _execute(key):
    try:
        _CONTEXTS[key]._execute()  # a context that was destroyed with work pending is an error
    except BaseException:
        errors.append(traceback.format_exc())


def live_contexts():
    return len(_CONTEXTS)


class ContextDouble:
    def __init__(self, engine):
        self._engine = engine
        self._shapes, self._addresses, self._scratch, self._state = {}, {}, None, "new"
        _CONTEXTS[id(self)] = self

    def set_device_memory(self, memory, size):
        assert size >= self._engine.device_memory_size_v2
        self._scratch = memory, size

    def set_input_shape(self, name, shape):
        assert self._state != "captured"
        self._shapes[name] = tuple(shape)
        return all(1 <= n <= top for n, top in zip(shape, self._engine._largest[name], strict=True))

    def _infer(self, read):
        session = self._engine._session
        results = session.run(None, {name: read(name) for name in self._engine._largest})
        return {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}

    def get_tensor_shape(self, name):
        if name not in self._shapes:
            outputs = self._infer(lambda name: np.ones(self._shapes[name], self._engine._types[name]))
            self._shapes.update({name: array.shape for name, array in outputs.items()})
        return self._shapes[name]

    def set_tensor_address(self, name, memory):
        assert self._state != "captured"
        self._addresses[name] = memory
        return True

    def _view(self, name):
        array = view(self._addresses[name], self._shapes[name], self._engine._types[name])
        if name in self._engine._channels_last:
            batch, channels, height, width = array.shape
            return array.reshape(batch, height, width, channels).transpose(0, 3, 1, 2)
        return array

    def _execute(self):
        view(*self._scratch)
        for name, array in self._infer(self._view).items():
            self._view(name)[...] = array

    def execute_async_v3(self, stream_handle):
        capturing = driver().stand_in_is_capturing()
        assert self._state != "new" or not capturing, "enqueue once before capturing"
        self._state = "captured" if capturing or self._state == "captured" else "warm"
        status = driver().cuLaunchHostFunc(ctypes.c_void_p(stream_handle), _execute, ctypes.c_void_p(id(self)))
        return status == 0 and self._addresses.keys() == self._engine._types.keys()


class _Logger:
    ERROR = 1

    def __init__(self, severity):
        self.min_severity = severity


def install(monkeypatch, rtx=False):
    """Put the double in TensorRT's place, and return it as a `Library`."""
    module = SimpleNamespace(
        __version__="1.7.0" if rtx else "10.3.0",
        Logger=_Logger,
        TensorIOMode=TensorIOMode,
        TensorFormat=TensorFormat,
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
        DynamicShapesKernelSpecializationStrategy=SimpleNamespace(EAGER=1),
        ComputeCapability=SimpleNamespace(SM75=75, SM89=89),
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=EngineDouble),
    )
    double = library.Library(module, rtx)
    for user in (builder, execution, library, runner, store):
        monkeypatch.setattr(user, "library", lambda: double)
    monkeypatch.setattr(builder, "compile_graph", compile_graph_double)
    monkeypatch.setattr(library.plugin, "tensorrt_major", lambda: None)
    return double
