"""The one sampling loop, which every back end runs."""

import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..data.images import resize
from ..errors import DiffdetError
from ..geometry.diffusion import TIMESTEPS, ddim_coefficients
from ..plugins.native import MAX_CANDIDATES
from .bundle import Manifest

MAX_STEPS, MAX_BOXES, MAX_BATCH = 100, 10_000, 64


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
    features = {**graphs.backbone(image, size), "size": size}
    state = noise[0]
    steps = coefficients.shape[0]
    for index in range(steps):
        step = graphs.head(features, state, noise[index + 1], coefficients[index], index == steps - 1)
        state = step.next_state
        yield step


@dataclass(frozen=True)
class Settings:
    """A caller's checked choices, and the noise and schedule that follow from them."""

    manifest: Manifest
    steps: int
    boxes: int
    seed: int = 0
    score: float = 0.0
    ensemble: str = "all"
    first_draw: np.ndarray | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, low, high in (("steps", 1, MAX_STEPS), ("boxes", 1, MAX_BOXES), ("seed", 0, 2**64 - 1)):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
                raise DiffdetError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
        if self.steps > 1 and not self.manifest.timesteps:
            raise DiffdetError(f"this model is a {self.manifest.family}, which makes one pass and has no steps; use 1")
        if not isinstance(self.score, numbers.Real) or not 0 <= self.score <= 1:
            raise DiffdetError(f"score must be from 0 to 1, not {self.score!r}")
        if self.ensemble not in ("all", "last"):
            raise DiffdetError(f"ensemble must be 'all' or 'last', not {self.ensemble!r}")
        if self.pooled_steps * self.boxes > MAX_CANDIDATES:
            raise DiffdetError(f"steps times boxes must not exceed {MAX_CANDIDATES}; lower one, or use ensemble 'last'")
        shape = (self.boxes, *self.manifest.state_shape)
        if self.first_draw is not None and (self.first_draw.shape != shape or not np.isfinite(self.first_draw).all()):
            raise DiffdetError(f"noise must be finite and shaped {shape}; its shape is {self.first_draw.shape}")

    def __str__(self) -> str:
        return f"steps {self.steps}, boxes {self.boxes}, seed {self.seed}, ensemble {self.ensemble}"

    @property
    def pooled_steps(self) -> int:
        """How many of the last steps reach NMS."""
        return self.steps if self.ensemble == "all" else 1

    @property
    def groups(self) -> int:
        """Into how many groups the pooled boxes fall. Each sends NMS as many pairs as it has boxes."""
        return 1 if self.manifest.joint_top else self.pooled_steps

    @functools.cached_property
    def noise(self) -> np.ndarray:
        """(steps + 1, boxes, ...). Every image gets the same, so its result cannot depend on its neighbours."""
        shape = (self.steps + 1, self.boxes, *self.manifest.state_shape)
        noise = np.random.default_rng(self.seed).standard_normal(shape, np.float32)
        if self.first_draw is not None:
            noise[0] = self.first_draw
        return noise

    @functools.cached_property
    def coefficients(self) -> np.ndarray:
        return ddim_coefficients(self.steps, self.manifest.timesteps or TIMESTEPS)


class Shape(NamedTuple):
    """The dynamic dimensions of the graphs."""

    batch: int
    height: int
    width: int
    boxes: int


@dataclass(frozen=True)
class Job:
    """RGB images that share one canvas, and how to sample them."""

    images: Sequence[np.ndarray]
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
        into = np.zeros((*self.shape[:3], 3), np.uint8) if into is None else into
        for slot, image in zip(into, self.images, strict=True):
            resized = resize(image, self.settings.manifest.resize)
            slot[: resized.shape[0], : resized.shape[1]] = resized
        return into

    def inputs(self) -> tuple[np.ndarray, ...]:
        """The arguments of `sample`, on the host."""
        return self.pixels(), self.sizes, self.noise, self.settings.coefficients
