"""Runs engines on the GPU: their execution contexts, their buffers, and the launches of RoIAlign between them."""

from collections.abc import Collection, Mapping

import numpy as np

from ....errors import DiffdetError
from ....plugins.kernels import FilteredRoiAlign, Kernel, RoiAlign
from ...cuda import driver
from ...cuda.driver_device import Buffer, DriverDevice
from ...graphs.plan import PLUGIN, Pooling
from ..interface import Features, Step
from .library import ContextFactory, library
from .store import Pipeline, StoredEngines, build_command

_DTYPES = {"FLOAT": np.float32, "HALF": np.float16}


def _check(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise DiffdetError(f"{library().name} could not {action}; see its message above, and rebuild the engines")


def _engine_names(pipeline: Pipeline) -> list[str]:
    return [part for part in pipeline if isinstance(part, str)]


class LoadedEngines:
    """The deserialised backbone and head, fused or not, and the activation memory that all their contexts share."""

    def __init__(self, stored: StoredEngines, device: DriverDevice, contexts: ContextFactory, fused: bool) -> None:
        trt = library()
        if stored.metadata.route == PLUGIN:
            trt.load_plugin()
        self.device, self.metadata = device, stored.metadata
        self.head = stored.metadata.fused_head if fused else stored.metadata.head
        # Python releases the next three attributes in the order of assignment, which is the order that TensorRT needs.
        self.contexts = contexts
        self.engines = {}
        self._runtime = trt.module.Runtime(trt.logger)
        for name in ["backbone", *_engine_names(self.head)]:
            self.engines[name] = self._runtime.deserialize_cuda_engine(stored.read(name))
            if self.engines[name] is None:
                where = f"{stored.path(name)} on {driver.gpu_name()}"
                raise DiffdetError(
                    f"{trt.name} cannot load {where}; run: {build_command(stored.bundle, stored.metadata)}"
                )
        activation_bytes = max(engine.device_memory_size_v2 for engine in self.engines.values())
        self.activations = device.empty((activation_bytes,), np.uint8)
        self.weights: dict[str, Buffer] = {}
        for part in self.head:
            if isinstance(part, Pooling) and part.filter:
                values = np.frombuffer(stored.read(part.filter.parameters), np.float16).copy()
                buffer = device.empty(values.shape, values.dtype)
                device.upload(buffer, values)
                self.weights[part.filter.parameters] = buffer

    def tensors_of(self, name: str) -> list[str]:
        """Return the names of an engine's inputs and outputs."""
        engine = self.engines[name]
        return [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]

    def inputs_of(self, name: str) -> list[str]:
        """Return the names of an engine's inputs."""
        input_mode = library().module.TensorIOMode.INPUT
        return [tensor for tensor in self.tensors_of(name) if self.engines[name].get_tensor_mode(tensor) == input_mode]


class _BoundEngine:
    """One execution context, bound to fixed addresses: a context must not change once it has been captured."""

    def __init__(self, loaded: LoadedEngines, name: str, tensors: Mapping[str, Buffer]) -> None:
        engine = loaded.engines[name]
        context, config = loaded.contexts.create(engine)
        self._context, self._config = context, config  # the configuration must outlive the context
        self._loaded, self._name = loaded, name
        _check(context is not None, f"create a context for the engine {name}")
        context.set_device_memory(loaded.activations.address, loaded.activations.nbytes)
        self._inputs = {tensor: tensors[tensor] for tensor in loaded.inputs_of(name)}
        for tensor, buffer in self._inputs.items():
            _check(context.set_input_shape(tensor, buffer.shape), f"give {tensor} the shape {buffer.shape}")
        self.outputs = {}
        for tensor in loaded.tensors_of(name):
            if tensor not in self._inputs:
                dtype = _DTYPES[engine.get_tensor_dtype(tensor).name]
                self.outputs[tensor] = loaded.device.empty(library().shape_in_memory(engine, context, tensor), dtype)
        for tensor, buffer in {**self._inputs, **self.outputs}.items():
            _check(context.set_tensor_address(tensor, buffer.address), f"bind {tensor}")

    def enqueue(self) -> None:
        _check(self._context.execute_async_v3(self._loaded.device.stream), f"run the engine {self._name}")


class _BoundPooling:
    """A launch of RoIAlign, fused or not, on fixed addresses. Its output reuses a `spare` buffer if one fits."""

    def __init__(
        self, device: DriverDevice, pooling: Pooling, tensors: Mapping[str, Buffer], spare: Collection[Buffer]
    ) -> None:
        boxes = tensors[pooling.boxes]  # (batch, n, 5)
        maps = [tensors[name] for name in pooling.maps]  # each (batch, h, w, channels)
        batch, box_count, _ = boxes.shape
        channels, dtype = maps[0].shape[3], maps[0].dtype
        shape = (batch, box_count, pooling.spec.bins**2, channels)
        fitting = [buffer for buffer in spare if (buffer.shape, buffer.dtype) == (shape, dtype)]
        output = fitting[0] if fitting else device.empty(shape, dtype)
        levels = [(level.address, level.shape) for level in maps]
        half = dtype == np.float16
        self._kernel: Kernel = RoiAlign.of(pooling.spec, levels, boxes.address, box_count, output.address, half)
        if pooling.filter:
            self._kernel = FilteredRoiAlign(
                pooling=self._kernel,
                narrow=tensors[pooling.filter.narrow].address,
                widen=tensors[pooling.filter.widen].address,
                parameters=tensors[pooling.filter.parameters].address,
                dynamic=pooling.filter.dynamic,
                pitch=channels * pooling.filter.dynamic,
            )
        self._device = device
        self.outputs = {pooling.output: output}

    def enqueue(self) -> None:
        self._device.launch(self._kernel)


class _BoundPipeline:
    """Engines and launches of RoIAlign that run in order, always on the buffers that they were bound to."""

    def __init__(self, loaded: LoadedEngines, pipeline: Pipeline, inputs: Mapping[str, Buffer]) -> None:
        self._device, self._inputs = loaded.device, dict(inputs)
        self._parts: list[_BoundEngine | _BoundPooling] = []
        self.tensors = {**loaded.weights, **inputs}
        rois: dict[str, Buffer] = {}
        for index, part in enumerate(pipeline):
            if isinstance(part, Pooling):
                # The RoIs are the largest tensors here, so the stages share their buffer where they can.
                read_later = {name for engine in _engine_names(pipeline[index:]) for name in loaded.inputs_of(engine)}
                in_use = [buffer for name, buffer in rois.items() if name in read_later]
                spare = [buffer for buffer in rois.values() if buffer not in in_use]
                self._parts.append(_BoundPooling(loaded.device, part, self.tensors, spare))
                rois.update(self._parts[-1].outputs)
            else:
                self._parts.append(_BoundEngine(loaded, part, self.tensors))
            self.tensors.update(self._parts[-1].outputs)
        self.outputs = self._parts[-1].outputs

    def enqueue(self, inputs: Mapping[str, Buffer]) -> None:
        """Enqueue every part. An input that is not in the buffer that was bound for it is copied there first."""
        for name, bound in self._inputs.items():
            if inputs[name].address != bound.address:
                self._device.copy(bound, inputs[name])
        for part in self._parts:
            part.enqueue()


class EngineGraphs:
    """The `Graphs` for one batch and canvas size. The backbone is bound once, and the head once per number of boxes."""

    def __init__(self, loaded: LoadedEngines) -> None:
        self._backbone: _BoundPipeline | None = None
        self._heads: dict[int, _BoundPipeline] = {}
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
            self._backbone = _BoundPipeline(self._loaded, ("backbone",), inputs)
        self._backbone.enqueue(inputs)
        return self._backbone.outputs

    def head(self, features: Features, state: Buffer, noise: Buffer, coefficients: Buffer, final: bool) -> Step:
        step_inputs = {"state": state, "noise": noise, "coefficients": coefficients}
        box_count = state.shape[1]
        if box_count not in self._heads:
            # These inputs come at another address in each step, so the head is bound to copies of them.
            copies = {name: self._device.empty(buffer.shape, buffer.dtype) for name, buffer in step_inputs.items()}
            self._heads[box_count] = _BoundPipeline(self._loaded, self._loaded.head, {**features, **copies})
        head = self._heads[box_count]
        head.enqueue({**features, **step_inputs})
        return Step(head.tensors["boxes"], head.tensors["scores"], head.tensors["next_state"])
