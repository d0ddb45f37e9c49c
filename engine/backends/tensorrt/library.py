"""Finds the installed TensorRT, checks that it can run here, and holds every difference from TensorRT-RTX.

TensorRT has no type annotations, so its objects are `Any`.
"""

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

_OLDEST_VERSION = (10, 3)
_OLDEST_GPU = 75  # the compute capability of Turing
OLDEST_GPU_OF_PORTABLE_ENGINES = 80
"""Engines that TensorRT-RTX builds without a GPU leave out Turing."""


def _cache_file_name(key: str) -> str:
    """Return a file name that is particular to `key` and to this GPU."""
    hashed = digest(f"{key} {driver.gpu_name()}".encode())
    return f"{hashed[:16]}.cache"


@dataclass(frozen=True)
class Library:
    """One edition of TensorRT: the module `tensorrt`, or `tensorrt_rtx` if `rtx` is true."""

    module: ModuleType
    rtx: bool

    @property
    def name(self) -> str:
        return f"{'TensorRT-RTX' if self.rtx else 'TensorRT'} {self.module.__version__}"

    @property
    def version(self) -> tuple[int, int]:
        """The major and minor version."""
        parts = self.module.__version__.split(".")
        return int(parts[0]), int(parts[1])

    @functools.cached_property
    def plugin_version(self) -> str | None:
        """The plugin library's version and hash, or None if this TensorRT cannot use the plugin.

        TensorRT-RTX never can: its parser aborts on a third-party plugin node.
        """
        if self.rtx or plugin.tensorrt_major() != self.version[0]:
            return None
        return f"{plugin.VERSION}+{digest(plugin.LIBRARY.read_bytes())[:12]}"

    @functools.cached_property
    def logger(self) -> Any:
        return self.module.Logger(self.module.Logger.ERROR)

    @functools.cached_property
    def cuda_major(self) -> int | None:
        """The CUDA version that the wheel was built for. None for JetPack's and the SDK's, which match the system."""
        pattern = r"tensorrt[-_]rtx[-_]cu(\d+)" if self.rtx else r"tensorrt[-_]cu(\d+)"
        matches = (re.fullmatch(pattern, package.name or "") for package in metadata.distributions())
        return max((int(match[1]) for match in matches if match), default=None)

    def unavailable_reason(self, gpu: driver.Gpu) -> str | None:
        """Return why this TensorRT cannot run on the GPU and its driver, with the remedy, or None if it can."""
        if self.cuda_major and self.cuda_major > gpu.cuda_version[0]:
            extra = "tensorrt-rtx-cu12" if self.rtx else "tensorrt-cu12"
            return (
                f"{self.name} is built for CUDA {self.cuda_major}, and the driver supports only CUDA "
                f"{gpu.cuda_version[0]}; update the driver, or in a new environment run: {install_command(extra)}"
            )
        cause = f"{self.name} does not run on {gpu.name}, of compute capability {gpu.capability / 10}"
        if gpu.capability < _OLDEST_GPU:
            return f"{cause}; use the back end torch"
        if self.rtx and not hasattr(self.module.ComputeCapability, f"SM{gpu.capability}"):
            return f"{cause}; use the back end torch, or run: {install_command('tensorrt')}"
        return None

    def load_plugin(self) -> None:
        """Register the plugin with TensorRT, unless that has been done."""
        registry = self.module.get_plugin_registry()
        identity = (plugin.NAME, plugin.VERSION, plugin.NAMESPACE)
        known = [(creator.name, creator.plugin_version, creator.plugin_namespace) for creator in registry.all_creators]
        if identity not in known:
            registry.load_library(str(plugin.LIBRARY))
        if registry.get_creator(*identity) is None:
            raise DiffdetError(f"{self.name} cannot load {plugin.LIBRARY}; reinstall diffdet with TENSORRT_ROOT set")

    def timing_cache(self) -> str | None:
        """Return the path of the timing cache that all builds on this GPU share. TensorRT-RTX uses none."""
        if self.rtx:
            return None
        path = user_cache() / "timing" / _cache_file_name(self.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return str(path)

    def builder_config(self, builder: Any, network: Any, profile: Any) -> Any:
        """Return the `IBuilderConfig` for a network and its Polygraphy optimisation profile."""
        if self.rtx:
            from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

            config = CreateConfigRTX(profiles=[profile], use_gpu=bool(driver.gpu_name()))(builder, network)
        else:
            from polygraphy.backend.trt import CreateConfig

            limits = None
            gpu = driver.first_gpu()
            if gpu and gpu.shares_memory:  # TensorRT would take all the memory, which a Jetson's system needs too
                limits = {self.module.MemoryPoolType.WORKSPACE: gpu.memory // 8}
            create = CreateConfig(profiles=[profile], memory_pool_limits=limits, load_timing_cache=self.timing_cache())
            config = create(builder, network)
        self.set_flags(config)
        return config

    def set_flags(self, config: Any) -> None:
        """Set the builder flags that every engine gets."""
        config.clear_flag(self.module.BuilderFlag.TF32)  # so FP32 means FP32; Polygraphy leaves it on for TensorRT-RTX
        # With this flag, an engine that could not be captured fails to build. TensorRT 10.3 to 11.1 have no such flag.
        if hasattr(self.module.BuilderFlag, "REQUIRE_USER_ALLOCATION"):
            config.set_flag(self.module.BuilderFlag.REQUIRE_USER_ALLOCATION)

    def store_channels_last(self, network: Any, names: Collection[str]) -> None:
        """Make the engine store these outputs, whose dimensions are (batch, c, h, w), as (batch, h, w, c)."""
        formats = self.module.TensorFormat
        for index in range(network.num_outputs):
            output = network.get_output(index)
            if output.name in names:
                layout = formats.HWC8 if output.dtype == self.module.DataType.HALF else formats.HWC
                output.allowed_formats = 1 << int(layout)

    def shape_in_memory(self, engine: Any, context: Any, output: str) -> tuple[int, ...]:
        """Return an output's dimensions in the order in which it is stored."""
        shape = tuple(context.get_tensor_shape(output))
        if engine.get_tensor_format(output) == self.module.TensorFormat.LINEAR:
            return shape
        batch, channels, height, width = shape
        return batch, height, width, channels


class ContextFactory:
    """Creates execution contexts for the set of engines that `key` names. The caller gives them activation memory.

    TensorRT-RTX compiles kernels for each new context. The contexts share one cache of those kernels, which
    `save_cache` stores for later processes.
    """

    def __init__(self, trt: Library, key: str) -> None:
        self._trt = trt
        self._file = f"rtx-runtime/{_cache_file_name(key)}"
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
        """Return a new context (None if TensorRT fails) and its configuration.

        Both the configuration and this factory must outlive the context.
        """
        if not self._trt.rtx:
            strategy = self._trt.module.ExecutionContextAllocationStrategy.USER_MANAGED
            return engine.create_execution_context(strategy), None
        config = self._runtime_config(engine)
        self._unsaved = True
        return engine.create_execution_context(config), config

    def save_cache(self) -> None:
        if self._unsaved:
            write_cached(self._file, bytes(self._cache.serialize()))
            self._unsaved = False


def is_installed() -> bool:
    return installed("tensorrt") or installed("tensorrt_rtx")


@functools.cache
def library() -> Library:
    """Import TensorRT if it is installed, and otherwise TensorRT-RTX. Raise DiffdetError if that cannot be used."""
    if not is_installed():
        raise DiffdetError("TensorRT is not installed; 'diffdet doctor' gives the command for this machine")
    from polygraphy import config

    rtx = not installed("tensorrt")
    config.USE_TENSORRT_RTX = rtx  # read when its TensorRT back end is first imported
    try:
        trt = Library(importlib.import_module("tensorrt_rtx" if rtx else "tensorrt"), rtx)
    except (ImportError, OSError) as error:
        raise DiffdetError(f"TensorRT cannot be loaded ({first_line(error)}); install it again") from error
    if not rtx and trt.version < _OLDEST_VERSION:
        raise DiffdetError(f"{trt.name} is too old; install TensorRT 10.3 or later")
    return trt


def unavailable_reason() -> str | None:
    """Return why the `tensorrt` back end cannot run on this machine, with the remedy, or None if it can."""
    gpu = driver.first_gpu()
    if not gpu:
        return "the tensorrt back end needs an NVIDIA GPU, and none was found; use onnxruntime"
    try:
        return library().unavailable_reason(gpu) or driver.why_no_kernels(gpu)
    except DiffdetError as error:
        return str(error)
