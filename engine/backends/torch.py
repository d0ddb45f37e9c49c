"""Runs the PyTorch modules: with PyTorch's operators, or on a GPU with our kernels, which allow CUDA graphs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ...data.cache import cached
from ...models.base import Model
from ...models.fused import fuse, fuse_filters
from ..bundle import PROBE, WEIGHTS, Bundle, digest
from ..bundle.manifest import MAX_BOXES, MAX_SIDE
from ..checks import probe
from ..cuda import tuning
from .interface import Backend, Features, Graphs, Shape, Step

_CUDNN_FLAGS = threading.Lock()  # cuDNN's flags are global, so only one detector at a time may set them


class TorchBackend(Backend):
    """Runs a model on the device and in the precision that it has."""

    def __init__(self, model: Model) -> None:
        self._model, self._target = model, model.pyramid.mean.device
        self.precision = "fp16" if model.pyramid.dtype == torch.float16 else "fp32"
        if self._target.type == "cuda":
            self.device = torch.cuda.get_device_name()

    def use_kernels(self) -> None:
        """Swap in our kernels. Pooling in plain PyTorch cannot be captured, and with them every layer can."""
        from ..cuda.torch_device import TorchDevice

        fuse(self._model)
        self.cuda = TorchDevice()

    def _use_fused(self, fused: bool) -> None:
        self.fused = fuse_filters(self._model, fused)

    def check(self, bundle: Bundle) -> None:
        """Refuse a GPU that fails the probe. Then use the fused kernel if it passes too and is faster here."""
        self._probe(bundle)
        if not self.cuda or not tuning.fusing_is_allowed() or not fuse_filters(self._model, True):
            return
        key = repr((bundle.manifest.files[WEIGHTS], self.device, torch.__version__))
        verdict = cached(f"fused/{digest(key.encode())[:16]}", lambda: self._try_fused(bundle))
        self._use_fused(verdict == b"faster")
        if self.fused:
            self._probe(bundle)

    def _probe(self, bundle: Bundle) -> None:
        probe.check(self, bundle.read(PROBE), self.precision, f"{self.precision} PyTorch on {self.device}")

    def _try_fused(self, bundle: Bundle) -> bytes:
        """Time a frame with and without the fused kernel, and return the verdict as the cache stores it."""

        def milliseconds(fused: bool) -> float:
            assert self.cuda
            self._use_fused(fused)
            return tuning.frame_milliseconds(self.cuda, self, tuning.typical_job(bundle.manifest, MAX_BOXES, MAX_SIDE))

        return b"faster" if tuning.fused_is_better(lambda: self._probe(bundle), milliseconds) else b"no faster"

    def graphs(self, shape: Shape) -> Graphs:
        return self

    @contextmanager
    def active(self) -> Iterator[None]:
        # Not inference_mode: before torch 2.11, a capture made in it breaks every later one that is not.
        with torch.no_grad(), super().active():
            yield

    def put(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._target)

    def get(self, tensor: Tensor) -> np.ndarray:
        return tensor.cpu().numpy()

    def backbone(self, image: Tensor, size: Tensor) -> dict[str, Tensor]:
        if self._target.type != "cuda":
            return self._model.encode(image, size)
        # cuDNN would otherwise run FP32 convolutions in TF32. A replayed frame does not come here.
        with _CUDNN_FLAGS, torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            return self._model.encode(image, size)

    def head(self, features: Features, state: Tensor, noise: Tensor, coefficients: Tensor, final: bool) -> Step:
        return Step(*self._model.step(features, state, noise, coefficients, final))

    def close(self) -> None:
        del self._model
        super().close()
