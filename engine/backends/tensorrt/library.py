"""The installed TensorRT, whether it can run here, and every difference between its editions."""

import functools
import importlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib import metadata
from types import ModuleType
from typing import Any

from ....data.cache import read_cached, write_cached
from ....data.files import user_cache
from ....errors import DiffdetError, first_line, install_command, installed
from ....plugins import plugin
from ...bundle import digest
from ...cuda import driver

OLDEST = (10, 3)
_OLDEST_GPU = 75
OLDEST_GPU_OF_PORTABLE_ENGINES = 80
"""Engines that TensorRT-RTX builds without a GPU leave out Turing."""


@dataclass(frozen=True)
class Library:
    module: ModuleType
    rtx: bool

    @property
    def name(self) -> str:
        return f"{'TensorRT-RTX' if self.rtx else 'TensorRT'} {self.module.__version__}"

    @functools.cached_property
    def plugin_version(self) -> str | None:
        """The plugin library's version, if this TensorRT can use it.

        TensorRT-RTX never does: its parser aborts on a third-party plugin node.
        """
        if self.rtx or plugin.tensorrt_major() != int(self.module.__version__.split(".")[0]):
            return None
        return f"{plugin.VERSION}+{digest(plugin.LIBRARY.read_bytes())[:12]}"

    @functools.cached_property
    def logger(self) -> Any:
        return self.module.Logger(self.module.Logger.ERROR)

    @functools.cached_property
    def cuda_major(self) -> int | None:
        """The CUDA version that its wheel was built for. JetPack's and the SDK's have no wheel, and fit the system."""
        pattern = "tensorrt[-_]rtx[-_]cu(\\d+)" if self.rtx else "tensorrt[-_]cu(\\d+)"
        found = (re.fullmatch(pattern, own.name or "") for own in metadata.distributions())
        return max((int(match[1]) for match in found if match), default=None)

    def obstacle(self, gpu: driver.Gpu) -> str | None:
        """Why it cannot run on this GPU and driver, with the remedy; None if it can."""
        if self.cuda_major and self.cuda_major > gpu.cuda_version[0]:
            extra = "tensorrt-rtx-cu12" if self.rtx else "tensorrt-cu12"
            return (
                f"{self.name} is built for CUDA {self.cuda_major}, and the driver serves only CUDA "
                f"{gpu.cuda_version[0]}; update the driver, or in a new environment run: {install_command(extra)}"
            )
        about = f"{self.name} does not run on {gpu.name}, of compute capability {gpu.capability / 10}"
        if gpu.capability < _OLDEST_GPU:
            return f"{about}; use the back end torch"
        if self.rtx and not hasattr(self.module.ComputeCapability, f"SM{gpu.capability}"):
            return f"{about}; use the back end torch, or run: {install_command('tensorrt')}"
        return None

    def load_plugin(self) -> None:
        registry = self.module.get_plugin_registry()
        identity = (plugin.NAME, plugin.VERSION, plugin.NAMESPACE)
        if not any((c.name, c.plugin_version, c.plugin_namespace) == identity for c in registry.all_creators):
            registry.load_library(str(plugin.LIBRARY))
        if registry.get_creator(*identity) is None:
            raise DiffdetError(f"{self.name} cannot load {plugin.LIBRARY}; reinstall diffdet with TENSORRT_ROOT set")

    def timing_cache(self) -> str | None:
        """The file of measured kernels that all builds on this GPU share. TensorRT-RTX measures none."""
        if self.rtx:
            return None
        path = user_cache() / "timing" / f"{digest(f'{self.name} {driver.gpu_name()}'.encode())[:16]}.cache"
        path.parent.mkdir(parents=True, exist_ok=True)
        return str(path)

    def builder_config(self, builder: Any, network: Any, profile: Any) -> Any:
        """Made through Polygraphy."""
        if self.rtx:
            from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

            config = CreateConfigRTX(profiles=[profile], use_gpu=bool(driver.gpu_name()))(builder, network)
        else:
            from polygraphy.backend.trt import CreateConfig

            # TensorRT would take all of the memory, which on a Jetson is the system's too.
            board = driver.first_gpu() if driver.shares_memory() else None
            limits = {self.module.MemoryPoolType.WORKSPACE: board.memory // 8} if board else None
            create = CreateConfig(profiles=[profile], memory_pool_limits=limits, load_timing_cache=self.timing_cache())
            config = create(builder, network)
        self.set_flags(config)
        return config

    def set_flags(self, config: Any) -> None:
        config.clear_flag(self.module.BuilderFlag.TF32)  # so FP32 means FP32; Polygraphy leaves it on for TensorRT-RTX
        # The build then fails unless the engine can be captured. TensorRT 10.3 to 11.1 have no such flag.
        if hasattr(self.module.BuilderFlag, "REQUIRE_USER_ALLOCATION"):
            config.set_flag(self.module.BuilderFlag.REQUIRE_USER_ALLOCATION)

    def store_channels_last(self, network: Any, names: Collection[str]) -> None:
        """Have these outputs, whose dimensions are (batch, c, h, w), lie in memory as (batch, h, w, c)."""
        formats = self.module.TensorFormat
        for output in map(network.get_output, range(network.num_outputs)):
            if output.name in names:
                layout = formats.HWC8 if output.dtype == self.module.DataType.HALF else formats.HWC
                output.allowed_formats = 1 << int(layout)

    def shape_in_memory(self, engine: Any, context: Any, output: str) -> tuple[int, ...]:
        """An output's dimensions, in the order in which it is stored."""
        shape = tuple(context.get_tensor_shape(output))
        if engine.get_tensor_format(output) == self.module.TensorFormat.LINEAR:
            return shape
        batch, channels, height, width = shape
        return batch, height, width, channels


class Contexts:
    """Makes the execution contexts of a set of engines. They bring no activation memory of their own.

    TensorRT-RTX compiles kernels for each context. All share one cache of those, which is kept between processes.
    """

    def __init__(self, trt: Library, key: str) -> None:
        self._trt = trt
        self._file = f"rtx-runtime/{digest(f'{key} {driver.gpu_name()}'.encode())[:16]}.cache"
        self._cache: Any = None
        self._unsaved = False

    def _runtime_config(self, engine: Any) -> Any:
        module, config = self._trt.module, engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(module.ExecutionContextAllocationStrategy.USER_MANAGED)
        # By default the fast kernels are compiled in the background, and a capture would keep the fallbacks.
        config.dynamic_shapes_kernel_specialization_strategy = module.DynamicShapesKernelSpecializationStrategy.EAGER
        if self._cache is None:
            self._cache = config.create_runtime_cache()
            if saved := read_cached(self._file):
                self._cache.deserialize(saved)  # leaves it empty if the driver or the library has changed
        config.set_runtime_cache(self._cache)
        return config

    def create(self, engine: Any) -> tuple[Any, object]:
        """A context, or None if TensorRT fails; and its configuration, which must outlive it as this object must."""
        if not self._trt.rtx:
            strategy = self._trt.module.ExecutionContextAllocationStrategy.USER_MANAGED
            return engine.create_execution_context(strategy), None
        config = self._runtime_config(engine)
        self._unsaved = True
        return engine.create_execution_context(config), config

    def save(self) -> None:
        if self._unsaved:
            write_cached(self._file, bytes(self._cache.serialize()))
            self._unsaved = False


def is_installed() -> bool:
    return installed("tensorrt") or installed("tensorrt_rtx")


@functools.cache
def library() -> Library:
    """TensorRT if it is installed, else TensorRT-RTX."""
    if not is_installed():
        raise DiffdetError("TensorRT is not installed; 'diffdet doctor' gives the command for this machine")
    from polygraphy import config

    rtx = not installed("tensorrt")
    config.USE_TENSORRT_RTX = rtx  # read when its TensorRT back end is first imported
    try:
        found = Library(importlib.import_module("tensorrt_rtx" if rtx else "tensorrt"), rtx)
    except (ImportError, OSError) as error:
        raise DiffdetError(f"TensorRT cannot be loaded ({first_line(error)}); install it again") from error
    if not rtx and tuple(map(int, found.module.__version__.split(".")[:2])) < OLDEST:
        raise DiffdetError(f"{found.name} is too old; install TensorRT 10.3 or later")
    return found


def obstacle() -> str | None:
    """Why the back end cannot run on this machine, with the remedy; None if it can."""
    gpu = driver.first_gpu()
    if not gpu:
        return "the tensorrt back end needs an NVIDIA GPU, and none was found; use onnxruntime"
    try:
        return library().obstacle(gpu) or driver.why_no_kernels(gpu)
    except DiffdetError as error:
        return str(error)
