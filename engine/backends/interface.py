"""The interface of a back end. It runs the backbone and the head, and leaves the sampling loop to `sampling`."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ..cuda.device import Device

Tensor: TypeAlias = Any
"""A tensor of whichever type the back end uses: a NumPy array, a PyTorch tensor or a `cuda.device.Buffer`."""
Features: TypeAlias = Mapping[str, Tensor]
"""What the head reads of an image, by name: the backbone's outputs, and the backbone's input "size"."""


class Shape(NamedTuple):
    """The dynamic dimensions of the graphs."""

    batch: int
    height: int
    width: int
    boxes: int


class Step(NamedTuple):
    """The head's outputs."""

    boxes: Tensor  # (batch, n, 5)
    scores: Tensor  # (batch, n, classes)
    next_state: Tensor  # (batch, n, ...)


class Graphs(Protocol):
    """A model's two graphs for one batch and canvas. Outputs stay valid until that graph runs again."""

    def put(self, array: np.ndarray) -> Tensor:
        """Make a tensor of a host array."""

    def get(self, tensor: Tensor) -> np.ndarray:
        """Wait for a tensor and return it on the host."""

    def backbone(self, image: Tensor, size: Tensor) -> Mapping[str, Tensor]:
        """Return the feature maps by name, and for ReDiffDet the conditional boxes.

        `image` is (batch, H, W, 3) uint8. `size` is (batch, 2): each image's height and width before padding.
        """

    def head(self, features: Features, state: Tensor, noise: Tensor, coefficients: Tensor, final: bool) -> Step:
        """Take one DDIM step. Nothing reads the next state of the `final` step, so a back end may skip it."""


class Backend(ABC):
    """A runtime with a model loaded. Call it only inside `active()`, and from one thread at a time."""

    precision = "fp32"
    device = "CPU"
    batch = 1
    """The number of images worth running together."""
    fused = False
    """Whether pooling and the filter after it run as one kernel."""
    cuda: Device | None = None
    """The stream that the graphs run on, if they can be captured there."""

    @abstractmethod
    def graphs(self, shape: Shape) -> Graphs:
        """Return the graphs for this batch and canvas, and for any number of boxes within `limits(shape)`."""

    def limits(self, shape: Shape) -> Hashable:
        """Return the limits that the graphs for `shape` were built with. They change if larger graphs are loaded."""
        return None

    def active(self) -> AbstractContextManager[object]:
        """Make the back end's device current in this thread."""
        return self.cuda.active() if self.cuda else nullcontext()

    def close(self) -> None:
        """Release the model and its device memory now."""
        if self.cuda:
            self.cuda.close()
