"""Test doubles of pycuda, the CUDA driver and TensorRT. They are no evidence that anything ran on a GPU.

"Device" memory is host memory, and an "engine" is the lowered ONNX graph on ONNX Runtime. The doubles
enforce the rules that the real ones document: work is asynchronous, a capture records addresses and
allows no allocation or wait, and a captured context must not change.
"""

import ctypes
import enum
import json
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from diffdet.engine import simulator
from diffdet.engine.sampling import Shape
from diffdet.engine.tensorrt.lowering import input_shapes, lower


class GpuDouble:
    """One GPU with one stream. `log` names everything that the host asked of it."""

    def __init__(self):
        self.log, self.pending, self.captured, self.graphs = [], [], None, {}
        self.allocations = weakref.WeakSet()
        self.thread = threading.local()

    def call(self, name, capturable=False):
        assert getattr(self.thread, "depth", 0) > 0, f"{name} needs a current context"
        assert capturable or self.captured is None, f"{name} is not allowed during a capture"
        self.log.append(name)

    def enqueue(self, name, work):
        self.call(name, capturable=True)
        (self.pending if self.captured is None else self.captured).append(work)

    def synchronize(self):
        self.call("synchronize")
        while self.pending:
            self.pending.pop(0)()

    def view(self, address, shape, dtype=np.uint8):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        assert any(int(a) <= address and address + size <= int(a) + a.memory.size for a in self.allocations), (
            "bad address"
        )
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)

    def pycuda(self):
        gpu = self

        class Allocation:
            def __init__(self, size):
                gpu.call("mem_alloc")
                self.memory = np.full(size, 255, np.uint8)  # NaN, if read before it is written
                gpu.allocations.add(self)

            def __int__(self):
                return self.memory.ctypes.data

        def shift(by):
            gpu.thread.depth = getattr(gpu.thread, "depth", 0) + by

        def pinned(shape, dtype):
            gpu.call("pagelocked_empty")
            return np.full(shape, 77, dtype)

        return SimpleNamespace(
            init=lambda: None,
            Device=lambda _: SimpleNamespace(retain_primary_context=lambda: SimpleNamespace(push=lambda: shift(1))),
            Context=SimpleNamespace(pop=lambda: shift(-1)),
            Stream=lambda flags: SimpleNamespace(handle=7, synchronize=gpu.synchronize),
            Event=lambda flags: SimpleNamespace(record=lambda stream: None, synchronize=gpu.synchronize),
            event_flags=SimpleNamespace(DISABLE_TIMING=2),
            MemoryError=MemoryError,
            mem_alloc=Allocation,
            pagelocked_empty=pinned,
            memcpy_htod_async=lambda to, array, _: gpu.enqueue(
                "upload", lambda: np.copyto(gpu.view(to, array.shape, array.dtype), array)
            ),
            memcpy_dtoh_async=lambda array, at, _: gpu.enqueue(
                "download", lambda: np.copyto(array, gpu.view(at, array.shape, array.dtype))
            ),
            memcpy_dtod_async=lambda to, at, size, _: gpu.enqueue(
                "copy", lambda: np.copyto(gpu.view(to, size), gpu.view(at, size))
            ),
        )

    def driver(self, real):
        """`real` is cuda.bindings.driver, whose enumerations are used as they are."""
        done = real.CUresult.CUDA_SUCCESS

        def keep(work):
            handle = object()
            self.graphs[handle] = work
            return done, handle

        def begin(stream, mode):
            self.call("capture")
            self.captured = []
            return (done,)

        def end(stream):
            work, self.captured = self.captured, None
            return keep(work)

        def launch(executable, stream):
            work = self.graphs[executable]
            self.enqueue("launch", lambda: [step() for step in work])
            return (done,)

        def destroy(handle):
            del self.graphs[handle]
            return (done,)

        return SimpleNamespace(
            CUresult=real.CUresult,
            CUstreamCaptureMode=real.CUstreamCaptureMode,
            cuStreamBeginCapture=begin,
            cuStreamEndCapture=end,
            cuGraphInstantiate=lambda graph, flags: keep(self.graphs[graph]),
            cuGraphLaunch=launch,
            cuGraphDestroy=destroy,
            cuGraphExecDestroy=destroy,
        )


class TensorIOMode(enum.Enum):
    INPUT, OUTPUT = 1, 2


class DataType(enum.Enum):
    FLOAT, HALF, UINT8 = np.float32, np.float16, np.uint8


def compile_graph_double(graph, precision, profile, plugins, wide):
    if precision == "int8":  # ONNX Runtime 1.23 rounds wrongly when it quantises FP16
        return json.dumps(profile).encode() + b"\n" + simulator._rounding(graph, wide), 0
    return json.dumps(profile).encode() + b"\n" + lower(graph, precision, False, wide).SerializeToString(), 0


class EngineDouble:
    device_memory_size_v2 = 1024

    def __init__(self, gpu, plan):
        header, _, graph = plan.partition(b"\n")
        batch, boxes, size = json.loads(header)
        model = onnx.load_from_string(graph)
        self._gpu, self._largest = gpu, input_shapes(model, Shape(batch, size, size, boxes))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self._session = onnxruntime.InferenceSession(graph, options)
        # Outputs first: nothing promises an order.
        tensors = [*model.graph.output, *model.graph.input]
        self._types = {t.name: onnx.helper.tensor_dtype_to_np_dtype(t.type.tensor_type.elem_type) for t in tensors}
        self.num_io_tensors = len(tensors)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._largest else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return DataType(self._types[name].type)

    def create_execution_context(self, strategy):
        self._gpu.call("create_execution_context")
        return ContextDouble(self)


class ContextDouble:
    def __init__(self, engine):
        self._engine, self._gpu = engine, engine._gpu
        self._shapes, self._addresses, self._scratch, self._state = {}, {}, None, "new"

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

    def execute_async_v3(self, stream_handle):
        capturing = self._gpu.captured is not None
        assert self._state != "new" or not capturing, "enqueue once before capturing"
        self._state = "captured" if capturing else "warm"

        def view(name):
            return self._gpu.view(self._addresses[name], self._shapes[name], self._engine._types[name])

        def work():
            self._gpu.view(*self._scratch)
            for name, array in self._infer(view).items():
                view(name)[...] = array

        self._gpu.enqueue("execute", work)
        return self._addresses.keys() == self._engine._types.keys()


def tensorrt_double(gpu):
    class Logger:
        ERROR = 1

        def __init__(self, severity):
            self.min_severity = severity

    return SimpleNamespace(
        __version__="10.3.0",
        Logger=Logger,
        TensorIOMode=TensorIOMode,
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda plan: EngineDouble(gpu, plan)),
    )
