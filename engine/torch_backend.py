"""The PyTorch modules: eager on a CPU, and captured with the native kernels on a GPU."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from ..models.base import Model
from ..models.fused import fuse
from .backend import Backend
from .frames import CapturingBackend
from .sampling import Graphs, Shape, Step


class TorchBackend(Backend):
    """Runs a model operator by operator, on the device and in the precision that it has."""

    def __init__(self, model: Model) -> None:
        self._model, self._target = model, model.pyramid.mean.device
        self.precision = "fp16" if model.pyramid.dtype == torch.float16 else "fp32"
        if self._target.type == "cuda":
            self.device = torch.cuda.get_device_name()

    def graphs(self, shape: Shape) -> Graphs:
        return self

    @contextmanager
    def active(self) -> Iterator[None]:
        # cuDNN would otherwise run FP32 convolutions in TF32.
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield

    def put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._target)

    def get(self, tensor: Tensor) -> np.ndarray:
        return tensor.cpu().numpy()

    def backbone(self, image: Tensor, size: Tensor) -> dict[str, Tensor]:
        return self._model.encode(image, size)

    def head(
        self, features: Mapping[str, Tensor], state: Tensor, noise: Tensor, coefficients: Tensor, final: bool
    ) -> Step:
        return Step(*self._model.step(features, state, noise, coefficients, final))


def _dtype(dtype: DTypeLike) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


class TorchDevice:
    """`Device` on a stream of PyTorch's."""

    def __init__(self) -> None:
        self.queue = torch.cuda.Stream()
        self.stream: int = self.queue.cuda_stream
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        return torch.empty(shape, dtype=_dtype(dtype), device=self.queue.device)

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return torch.empty(shape, dtype=_dtype(dtype), pin_memory=True).numpy()

    def address(self, tensor: Tensor) -> int:
        return tensor.data_ptr()

    def upload(self, target: Tensor, source: np.ndarray) -> None:
        target.copy_(torch.from_numpy(source), non_blocking=True)

    def download(self, target: np.ndarray, source: Tensor) -> None:
        torch.from_numpy(target).copy_(source, non_blocking=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        # Replays never overlap, so graphs share their intermediates. A pool lasts only while a graph holds it.
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs), None)
        graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        self._graphs.add(graph)
        return graph.replay

    def mark(self) -> Callable[[], None]:
        return self.queue.record_event().synchronize

    def synchronize(self) -> None:
        self.queue.synchronize()


class CapturingTorchBackend(CapturingBackend, TorchBackend):
    """Needs the native library: pooling in plain PyTorch cannot be captured."""

    def __init__(self, model: Model) -> None:
        TorchBackend.__init__(self, fuse(model))
        device = TorchDevice()
        CapturingBackend.__init__(self, device)
        self._queue = device.queue
        self._queue.wait_stream(torch.cuda.current_stream())  # the weights are still being prepared there

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), torch.cuda.stream(self._queue):
            yield
