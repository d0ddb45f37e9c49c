"""The PyTorch modules: operator by operator, or on a GPU with our kernels, where they can be captured."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ...models.base import Model
from .interface import Backend, Features, Graphs, Shape, Step

_CUDNN_FLAGS = threading.Lock()  # they belong to the process, so all detectors take turns to set them


class TorchBackend(Backend):
    """Runs a model on the device and in the precision that it has."""

    def __init__(self, model: Model) -> None:
        self._model, self._target = model, model.pyramid.mean.device
        self.precision = "fp16" if model.pyramid.dtype == torch.float16 else "fp32"
        if self._target.type == "cuda":
            self.device = torch.cuda.get_device_name()

    def use_kernels(self) -> None:
        """Swap in our kernels. Pooling in plain PyTorch cannot be captured, and with them every layer can."""
        from ...models.fused import fuse
        from ..cuda.torch_device import TorchDevice

        fuse(self._model)
        self.cuda = TorchDevice()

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
