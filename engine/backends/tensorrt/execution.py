"""Engines on the GPU: their contexts, their buffers, and the launches of RoIAlign between them."""

from collections.abc import Collection, Mapping

import numpy as np

from ....errors import DiffdetError
from ....plugins.kernels import FilteredRoiAlign, Kernel, RoiAlign
from ...cuda import driver
from ...cuda.driver_device import Buffer, DriverDevice
from ...graphs.plan import PLUGIN, Pooling
from ..interface import Features, Step
from .library import Contexts, library
from .store import Engines, Plan

_DTYPES = {"FLOAT": np.float32, "HALF": np.float16}


def _succeeded(result: bool, action: str) -> None:
    if not result:
        raise DiffdetError(f"{library().name} could not {action}; see its message above, and rebuild the engines")


class LoadedEngines:
    """The backbone and one of the two heads, and the activation memory that all their contexts share."""

    def __init__(self, stored: Engines, device: DriverDevice, contexts: Contexts, fused: bool) -> None:
        trt = library()
        if stored.record.route == PLUGIN:
            trt.load_plugin()
        self.device, self.record = device, stored.record
        self.head = stored.record.fused_head if fused else stored.record.head
        # Python drops these three in this order, which is the one that TensorRT needs.
        self.contexts = contexts
        self.engines = {}
        self._runtime = trt.module.Runtime(trt.logger)
        for name in ("backbone", *(part for part in self.head if isinstance(part, str))):
            self.engines[name] = self._runtime.deserialize_cuda_engine(stored.read(name))
            if self.engines[name] is None:
                where = f"{stored.path(name)} on {driver.gpu_name()}"
                raise DiffdetError(f"{trt.name} cannot load {where}; run: {stored.command}")
        self.scratch = device.empty((max(engine.device_memory_size_v2 for engine in self.engines.values()),), np.uint8)
        self.weights: dict[str, Buffer] = {}
        for part in self.head:
            if isinstance(part, Pooling) and part.filter:
                values = np.frombuffer(stored.read(part.filter.parameters), np.float16).copy()
                self.weights[part.filter.parameters] = buffer = device.empty(values.shape, values.dtype)
                device.upload(buffer, values)

    def inputs_of(self, name: str) -> list[str]:
        engine, as_input = self.engines[name], library().module.TensorIOMode.INPUT
        tensors = map(engine.get_tensor_name, range(engine.num_io_tensors))
        return [tensor for tensor in tensors if engine.get_tensor_mode(tensor) == as_input]


class _BoundEngine:
    """One execution context, bound to fixed addresses: a context must not change once it has been captured."""

    def __init__(self, loaded: LoadedEngines, name: str, tensors: Mapping[str, Buffer]) -> None:
        engine = loaded.engines[name]
        context, config = loaded.contexts.create(engine)
        self._context, self._config = context, config
        self._loaded, self._name = loaded, name
        _succeeded(context is not None, f"create a context for the engine {name}")
        context.set_device_memory(loaded.scratch.address, loaded.scratch.nbytes)
        self._inputs = {tensor: tensors[tensor] for tensor in loaded.inputs_of(name)}
        for tensor, buffer in self._inputs.items():
            _succeeded(context.set_input_shape(tensor, buffer.shape), f"take {tensor} in the shape {buffer.shape}")
        self.outputs = {}
        for tensor in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if tensor not in self._inputs:
                dtype = _DTYPES[engine.get_tensor_dtype(tensor).name]
                self.outputs[tensor] = loaded.device.empty(library().shape_in_memory(engine, context, tensor), dtype)
        for tensor, buffer in {**self._inputs, **self.outputs}.items():
            _succeeded(context.set_tensor_address(tensor, buffer.address), f"bind {tensor}")

    def enqueue(self) -> None:
        _succeeded(self._context.execute_async_v3(self._loaded.device.stream), f"run the engine {self._name}")


class _BoundPooling:
    """A launch of the kernel. It writes into one of the `spare` buffers if one fits."""

    def __init__(
        self, device: DriverDevice, pooling: Pooling, tensors: Mapping[str, Buffer], spare: Collection[Buffer]
    ) -> None:
        boxes, maps = tensors[pooling.boxes], [tensors[name] for name in pooling.maps]
        shape, dtype = (*boxes.shape[:2], pooling.spec.bins**2, maps[0].shape[3]), maps[0].dtype
        fitting = [buffer for buffer in spare if (buffer.shape, buffer.dtype) == (shape, dtype)]
        output = fitting[0] if fitting else device.empty(shape, dtype)
        levels = [(level.address, level.shape) for level in maps]
        half = dtype == np.float16
        self._kernel: Kernel = RoiAlign.of(pooling.spec, levels, boxes.address, shape[1], output.address, half)
        if fused := pooling.filter:
            addresses = (tensors[name].address for name in (fused.narrow, fused.widen, fused.parameters))
            self._kernel = FilteredRoiAlign(self._kernel, *addresses, fused.dynamic, shape[3] * fused.dynamic)
        self._device, self.outputs = device, {pooling.output: output}

    def enqueue(self) -> None:
        self._device.launch(self._kernel)


class _BoundPlan:
    """Engines and poolings that run in turn, on the buffers that they were first given."""

    def __init__(self, loaded: LoadedEngines, plan: Plan, inputs: Mapping[str, Buffer]) -> None:
        self._device, self._inputs = loaded.device, dict(inputs)
        self._parts: list[_BoundEngine | _BoundPooling] = []
        self.tensors = {**loaded.weights, **inputs}
        pooled: dict[str, Buffer] = {}
        for index, part in enumerate(plan):
            if isinstance(part, Pooling):
                # The RoIs are the largest tensors here, so the stages share their buffer where they can.
                to_come = {name for later in plan[index:] if isinstance(later, str) for name in loaded.inputs_of(later)}
                in_use = [buffer for name, buffer in pooled.items() if name in to_come]
                spare = [buffer for buffer in pooled.values() if buffer not in in_use]
                self._parts.append(_BoundPooling(loaded.device, part, self.tensors, spare))
                pooled.update(self._parts[-1].outputs)
            else:
                self._parts.append(_BoundEngine(loaded, part, self.tensors))
            self.tensors.update(self._parts[-1].outputs)
        self.outputs = self._parts[-1].outputs

    def enqueue(self, inputs: Mapping[str, Buffer]) -> None:
        """An input that lies elsewhere than at first is copied there."""
        for name, bound in self._inputs.items():
            if inputs[name].address != bound.address:
                self._device.copy(bound, inputs[name])
        for part in self._parts:
            part.enqueue()


class EngineGraphs:
    """`Graphs` for one canvas. The backbone is bound when it first runs, and the head for each count of boxes."""

    def __init__(self, loaded: LoadedEngines) -> None:
        self._backbone: _BoundPlan | None = None
        self._heads: dict[int, _BoundPlan] = {}
        self._loaded, self._device = loaded, loaded.device

    def put(self, array: np.ndarray) -> Buffer:
        buffer = self._device.empty(array.shape, array.dtype)
        self._device.upload(buffer, np.ascontiguousarray(array))  # pageable memory has been read when this returns
        return buffer

    def get(self, tensor: Buffer) -> np.ndarray:
        array = np.empty(tensor.shape, tensor.dtype)
        self._device.download(array, tensor)
        self._device.synchronize()
        return array

    def backbone(self, image: Buffer, size: Buffer) -> dict[str, Buffer]:
        inputs = {"image": image, "size": size}
        if self._backbone is None:
            self._backbone = _BoundPlan(self._loaded, ("backbone",), inputs)
        self._backbone.enqueue(inputs)
        return self._backbone.outputs

    def head(self, features: Features, state: Buffer, noise: Buffer, coefficients: Buffer, final: bool) -> Step:
        changing = {"state": state, "noise": noise, "coefficients": coefficients}
        boxes = state.shape[1]
        if boxes not in self._heads:
            own = {name: self._device.empty(buffer.shape, buffer.dtype) for name, buffer in changing.items()}
            self._heads[boxes] = _BoundPlan(self._loaded, self._loaded.head, {**features, **own})
        head = self._heads[boxes]
        head.enqueue({**features, **changing})
        return Step(*(head.tensors[name] for name in Step._fields))
