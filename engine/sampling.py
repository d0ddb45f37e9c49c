"""The one sampling loop, which every back end runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..data.images import resize
from ..errors import DiffdetError
from .settings import Settings

MAX_BATCH = 64


class Step(NamedTuple):
    """The head graph's outputs, as a back end's own tensors."""

    boxes: Any  # (batch, n, 5)
    scores: Any  # (batch, n, classes)
    next_state: Any  # (batch, n, ...)


class Graphs(Protocol):
    """A model's two graphs on one back end. Outputs stay valid until that graph runs again."""

    def put(self, array: np.ndarray) -> Any:
        """Make a tensor of a host array."""

    def get(self, tensor: Any) -> np.ndarray:
        """Wait for a tensor and return it on the host."""

    def backbone(self, image: Any, size: Any) -> Mapping[str, Any]: ...

    def head(self, features: Mapping[str, Any], state: Any, noise: Any, coefficients: Any, final: bool) -> Step:
        """After the `final` step nothing reads the next state, so a back end may skip it."""


def sample(graphs: Graphs, image: Any, size: Any, noise: Any, coefficients: Any) -> Iterator[Step]:
    """Encode once, then denoise step by step. Nothing here waits for the device.

    image (batch, H, W, 3), size (batch, 2), noise (steps + 1, batch, n, ...), coefficients (steps, 4).
    """
    yield from denoise(graphs, {**graphs.backbone(image, size), "size": size}, noise, coefficients)


def denoise(graphs: Graphs, features: Mapping[str, Any], noise: Any, coefficients: Any) -> Iterator[Step]:
    state = noise[0]
    steps = coefficients.shape[0]
    for index in range(steps):
        step = graphs.head(features, state, noise[index + 1], coefficients[index], index == steps - 1)
        state = step.next_state
        yield step


class Shape(NamedTuple):
    """The dynamic dimensions of the graphs."""

    batch: int
    height: int
    width: int
    boxes: int


@dataclass(frozen=True)
class Job:
    """RGB images that share one canvas, and how to sample them."""

    images: Sequence[Any]  # all arrays, or all GpuImages
    settings: Settings

    @property
    def shape(self) -> Shape:
        return Shape(len(self.images), *self.settings.manifest.resize.canvas(self.images[0].shape), self.settings.boxes)

    @property
    def sizes(self) -> np.ndarray:
        """(batch, 2): each image's height and width after resizing."""
        return np.array([self.settings.manifest.resize.extent(image.shape) for image in self.images], np.float32)

    @property
    def noise(self) -> np.ndarray:
        return np.repeat(self.settings.noise[:, None], len(self.images), 1)

    def pixels(self, into: np.ndarray | None = None) -> np.ndarray:
        """(batch, H, W, 3). The padding is left as it is, since the backbone masks it."""
        if not isinstance(self.images[0], np.ndarray):
            raise DiffdetError("GPU images need a GPU back end and the native library; see 'diffdet doctor'")
        into = np.zeros((*self.shape[:3], 3), np.uint8) if into is None else into
        for slot, image in zip(into, self.images, strict=True):
            resized = resize(image, self.settings.manifest.resize)
            slot[: resized.shape[0], : resized.shape[1]] = resized
        return into
