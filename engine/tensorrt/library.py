"""The installed TensorRT, and every difference between its editions."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

from ...data.files import user_cache
from ...errors import DiffdetError, installed
from ...plugins import native
from .. import gpu
from ..bundle import digest

OLDEST = (10, 3)


@dataclass(frozen=True)
class Library:
    module: Any
    rtx: bool

    @property
    def name(self) -> str:
        return f"{'TensorRT-RTX' if self.rtx else 'TensorRT'} {self.module.__version__}"

    @functools.cached_property
    def plugins(self) -> str | None:
        """The plugin library's version, if this TensorRT can use it.

        TensorRT-RTX never does: its parser aborts on a third-party plugin node.
        """
        if self.rtx or native.tensorrt_major() != int(self.module.__version__.split(".")[0]):
            return None
        return f"{native.PLUGIN_VERSION}+{digest(native.LIBRARY.read_bytes())[:12]}"

    @functools.cached_property
    def logger(self) -> Any:
        return self.module.Logger(self.module.Logger.ERROR)

    def load_plugins(self) -> None:
        registry = self.module.get_plugin_registry()
        identity = (native.ROI_ALIGN_PLUGIN, native.PLUGIN_VERSION, native.PLUGIN_NAMESPACE)
        if not any((c.name, c.plugin_version, c.plugin_namespace) == identity for c in registry.all_creators):
            registry.load_library(str(native.LIBRARY))
        if registry.get_creator(*identity) is None:
            raise DiffdetError(f"{self.name} cannot load {native.LIBRARY}; reinstall diffdet with TENSORRT_ROOT set")

    def timing_cache(self) -> str | None:
        """The file of measured kernels that all builds on this GPU share. TensorRT-RTX measures none."""
        if self.rtx:
            return None
        path = user_cache() / "timing" / f"{digest(f'{self.name} {gpu.gpu_name()}'.encode())[:16]}.cache"
        path.parent.mkdir(parents=True, exist_ok=True)
        return str(path)

    def builder_config(self, profile: Any) -> Any:
        """Polygraphy's configuration. It leaves TF32 off, so FP32 means FP32."""
        if not self.rtx:
            from polygraphy.backend.trt import CreateConfig

            # TensorRT would take all of the memory, which on a Jetson is the system's too.
            board = gpu.first_gpu() if gpu.shares_memory() else None
            limits = {self.module.MemoryPoolType.WORKSPACE: board.memory // 8} if board else None
            return CreateConfig(profiles=[profile], memory_pool_limits=limits, load_timing_cache=self.timing_cache())
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        # Without a GPU it builds for every RTX architecture.
        return CreateConfigRTX(profiles=[profile], use_gpu=bool(gpu.gpu_name()))

    def create_context(self, engine: Any) -> tuple[Any, object]:
        """A context that brings no activation memory of its own, and what must outlive it."""
        strategy = self.module.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.rtx:
            return engine.create_execution_context(strategy), None
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        # By default the fast kernels are compiled in the background, and a capture would keep the fallbacks.
        config.dynamic_shapes_kernel_specialization_strategy = (
            self.module.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        return engine.create_execution_context(config), config


@functools.cache
def library() -> Library:
    """TensorRT if it is installed, else TensorRT-RTX."""
    rtx = not installed("tensorrt")
    if rtx and not installed("tensorrt_rtx"):
        raise DiffdetError("TensorRT is not installed; 'diffdet doctor' gives the command for this machine")
    from polygraphy import config

    config.USE_TENSORRT_RTX = rtx  # read when its TensorRT back end is first imported
    found = Library(importlib.import_module("tensorrt_rtx" if rtx else "tensorrt"), rtx)
    if not rtx and tuple(map(int, found.module.__version__.split(".")[:2])) < OLDEST:
        raise DiffdetError(f"{found.name} is too old; install TensorRT 10.3 or later")
    return found
