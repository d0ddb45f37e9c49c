"""The `tensorrt` back end."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ...errors import DiffdetError
from .. import gpu, probe
from ..bundle import GRAPHS, PROBE, Bundle
from ..calibrated import Variant
from ..frames import CapturingBackend
from ..sampling import Graphs, Shape, Step
from .builder import build
from .device import Buffer, CudaDevice
from .library import library
from .store import Engines, Profile, Record, building

_DTYPES = {"FLOAT": np.float32, "HALF": np.float16}


def _succeeded(result: bool, action: str) -> None:
    if not result:
        raise DiffdetError(f"{library().name} could not {action}; see its message above, and rebuild the engines")


class _Binding:
    """One execution context, bound once to fixed addresses.

    A context must not change after it has been captured. So an input that changes from call to call
    is copied into a buffer of the binding's own, and the others are read where they first lay.
    """

    def __init__(self, loaded: "_Loaded", graph: str, tensors: Mapping[str, Buffer], changing: set[str]) -> None:
        self._loaded, self._graph, device = loaded, graph, loaded.device
        engine = loaded.engines[graph]
        self._context, self._config = library().create_context(engine)
        _succeeded(self._context is not None, f"create a context for the {graph}")
        self._context.set_device_memory(loaded.scratch.address, loaded.scratch.nbytes)
        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        self._inputs: dict[str, Buffer] = {}
        for name in (n for n in names if engine.get_tensor_mode(n) == library().module.TensorIOMode.INPUT):
            given = tensors[name]
            _succeeded(self._context.set_input_shape(name, given.shape), f"take {name} in the shape {given.shape}")
            self._inputs[name] = device.empty(given.shape, given.dtype) if name in changing else given
        self.outputs = {
            name: device.empty(tuple(self._context.get_tensor_shape(name)), _DTYPES[engine.get_tensor_dtype(name).name])
            for name in names
            if name not in self._inputs
        }
        for name, buffer in {**self._inputs, **self.outputs}.items():
            _succeeded(self._context.set_tensor_address(name, buffer.address), f"bind {name}")

    def run(self, tensors: Mapping[str, Buffer]) -> dict[str, Buffer]:
        for name, bound in self._inputs.items():
            if tensors[name].address != bound.address:
                self._loaded.device.copy(bound, tensors[name])
        _succeeded(self._context.execute_async_v3(self._loaded.device.stream), f"run the {self._graph}")
        return self.outputs


class _Loaded:
    """Both engines on the GPU, and the activation memory that all their contexts share."""

    def __init__(self, stored: Engines, device: CudaDevice) -> None:
        trt = library()
        if stored.record.plugins:
            trt.load_plugins()
        self.device, self.profile = device, stored.record.profile
        self.engines: dict[str, Any] = {}
        self._runtime = trt.module.Runtime(trt.logger)
        for graph in GRAPHS:
            self.engines[graph] = self._runtime.deserialize_cuda_engine(stored.read(graph))
            if self.engines[graph] is None:
                raise DiffdetError(
                    f"{trt.name} cannot load {stored.path(graph)} on {gpu.gpu_name()}; run: {stored.command}"
                )
        self.scratch = device.empty((max(e.device_memory_size_v2 for e in self.engines.values()),), np.uint8)


class _Graphs:
    """The graphs for one shape, bound when each first runs."""

    def __init__(self, loaded: _Loaded) -> None:
        self._loaded, self._device = loaded, loaded.device
        self._bindings: dict[str, _Binding] = {}

    def put(self, array: np.ndarray) -> Buffer:
        buffer = self._device.empty(array.shape, array.dtype)
        self._device.upload(buffer, array := np.ascontiguousarray(array))
        self._device.synchronize()
        return buffer

    def get(self, tensor: Buffer) -> np.ndarray:
        array = np.empty(tensor.shape, tensor.dtype)
        self._device.download(array, tensor)
        self._device.synchronize()
        return array

    def _run(self, graph: str, fixed: Mapping[str, Buffer], **changing: Buffer) -> dict[str, Buffer]:
        tensors = {**fixed, **changing}
        if graph not in self._bindings:
            self._bindings[graph] = _Binding(self._loaded, graph, tensors, set(changing))
        return self._bindings[graph].run(tensors)

    def backbone(self, image: Buffer, size: Buffer) -> dict[str, Buffer]:
        return self._run("backbone", {"image": image, "size": size})

    def head(
        self, features: Mapping[str, Buffer], state: Buffer, noise: Buffer, coefficients: Buffer, final: bool
    ) -> Step:
        return Step(**self._run("head", features, state=state, noise=noise, coefficients=coefficients))


class TensorRtBackend(CapturingBackend):
    """Loads stored engines that fit, and builds them where none do."""

    def __init__(self, bundle: Bundle, precision: str, plugins: bool = True) -> None:
        self._plugins = plugins
        self._bundle, self.precision, self.device = bundle, precision, str(gpu.gpu_name())
        self._cuda = CudaDevice()
        super().__init__(self._cuda)
        self._loaded: _Loaded | None = None
        with self.active():
            self._load(probe.SHAPE, Profile.of(bundle))

    def active(self) -> AbstractContextManager[object]:
        return self._cuda.active()

    def _find(self, shape: Shape, base: Profile) -> Engines:
        wanted = Record.wanted(self._bundle, self.precision, base.fitting(shape), self._plugins)
        same_model = [e for e in Engines.stored(self._bundle) if e.record.graphs == wanted.graphs]
        usable = [
            e for e in same_model if e.record.runs_as(wanted) and e.record.profile.fitting(shape) == e.record.profile
        ]
        if usable:
            return max(usable, key=lambda engines: engines.record.profile)
        if not all(map(self._bundle.has, GRAPHS.values())):
            have = "; ".join(f"{e.record.precision} by {e.record.tensorrt} for {e.record.gpu}" for e in same_model)
            raise DiffdetError(
                f"no engine in {self._bundle.path} ({have or 'there are none'}) fits {self.precision} by "
                f"{wanted.tensorrt} on {wanted.gpu} with {shape.boxes} boxes; copy the .onnx files there and run: "
                + Engines(self._bundle, self._bundle.path, wanted).command
            )
        return build(self._bundle, self.precision, wanted.profile, self._plugins)

    def _load(self, shape: Shape, base: Profile) -> _Loaded:
        with building(self._bundle):
            stored = self._find(shape, base)
            self.forget()
            self._loaded = None  # frees the old engines first
            loaded = _Loaded(stored, self._cuda)
            if self.device not in stored.record.checked_on:
                subject = f"the {self.precision} engine on {self.device}"
                expected = Variant(self._bundle, self.precision).probe_errors
                probe.check(_Graphs(loaded), self._bundle.read(PROBE), self.precision, subject, expected)
                stored.mark_checked(self.device)
        self._loaded, self.batch = loaded, loaded.profile.batch
        return loaded

    def graphs(self, shape: Shape) -> Graphs:
        profile = self._loaded.profile if self._loaded else Profile.of(self._bundle)
        if self._loaded and profile.fitting(shape) == profile:
            return _Graphs(self._loaded)
        return _Graphs(self._load(shape, profile))

    def close(self) -> None:
        super().close()
        with self.active():
            self._loaded = None
