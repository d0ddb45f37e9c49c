"""What a caller may choose for a detection, checked."""

import functools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from ..data.levels import Reading
from ..errors import DiffdetError, check_whole
from ..geometry.diffusion import TIMESTEPS, ddim_coefficients
from ..geometry.resize import Resize
from ..geometry.tiles import Tiling, check_tiles
from ..plugins.kernels import MAX_CANDIDATES
from . import ENSEMBLES
from .bundle.manifest import MAX_BOXES, MAX_STEPS, Manifest

_READING = tuple(choice.name for choice in fields(Reading))


class Options(TypedDict, total=False):
    """The keywords of every way of detecting. None stands for the default."""

    steps: int | None
    """DDIM steps; by default the bundle's."""
    boxes: int | None
    """Noisy boxes per image or tile; by default the bundle's, and more for a large or crowded image."""
    seed: int | None
    """Of the noise, which is the same for every image; by default 0."""
    score: float | None
    """The lowest score returned, by default the bundle's; 0 gives all that survives NMS."""
    ensemble: str | None
    """With "all" every step is pooled before NMS; "last" takes the last step alone; by default the bundle's."""
    noise: ArrayLike | None
    """A standard-normal first draw to use instead of the seed's, shaped (boxes, ...)."""
    tile: int | None
    """The side of a scene's tiles, or 0 for none; by default the model's own, for an image well beyond it."""
    overlap: int | None
    """The least overlap of tiles; by default 200 for a tile of 1024, and in proportion."""
    bands: Sequence[int] | None
    """One band or three, counted from 1, to take as grey or as red, green and blue."""
    levels: Sequence[float] | None
    """The values that become 0 and 255; by default measured, for an image of more than 8 bits."""
    encoding: str | None
    """What a deep image's values are: "linear", "power" or "decibels"; by default judged from them."""


@functools.lru_cache(8)
def _seeded_noise(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """The same array for the same request, by which a GPU knows that it has this noise already."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def boxes_for(manifest: Manifest, canvas: tuple[int, int]) -> int:
    """The default boxes on a canvas (h, w): the bundle's for each tile's worth of area, so only a few counts occur."""
    rule = manifest.resize
    if manifest.fixed_boxes or not rule.tile:
        return manifest.boxes
    tiles = max(1, round(canvas[0] * canvas[1] / rule.tile_side**2))
    return min(MAX_BOXES, manifest.boxes * tiles)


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
    tile: int | None = None
    overlap: int | None = None
    reading: Reading = field(default_factory=Reading)
    follows_image: bool = False  # nobody chose `boxes`, so a large image gets more, and a crowded one is split

    @classmethod
    def of(cls, manifest: Manifest, options: Options) -> "Settings":
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"there is no option {min(unknown)!r}; choose from {', '.join(Options.__annotations__)}")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        chosen = {name: given.pop(name) for name in _READING if name in given}
        for name in chosen.keys() & {"bands", "levels"}:
            chosen[name] = tuple(np.ravel(chosen[name]).tolist())
        if "noise" in given:
            given["first_draw"] = np.array(given.pop("noise"), np.float32, ndmin=1)
            given.setdefault("boxes", len(given["first_draw"]))
        check_tiles(given.get("tile"), given.get("overlap"), manifest.resize)
        follows_image = "boxes" not in given and not manifest.fixed_boxes
        defaults = {name: getattr(manifest, name) for name in ("steps", "boxes", "ensemble", "score")}
        return cls(manifest, reading=Reading(**chosen), follows_image=follows_image, **{**defaults, **given})

    def __post_init__(self) -> None:
        check_whole("steps", self.steps, 1, MAX_STEPS)
        check_whole("boxes", self.boxes, 1, MAX_BOXES)
        check_whole("seed", self.seed, 0, 2**64 - 1)
        if self.steps > 1 and not self.manifest.timesteps:
            raise DiffdetError(f"this model is a {self.manifest.family}, which makes one pass and has no steps; use 1")
        if not isinstance(self.score, numbers.Real) or not 0 <= self.score <= 1:
            raise DiffdetError(f"score must be from 0 to 1, not {self.score!r}")
        if self.ensemble not in ENSEMBLES:
            raise DiffdetError(f"ensemble must be 'all' or 'last', not {self.ensemble!r}")
        if self.pooled_steps * self.boxes > MAX_CANDIDATES:
            raise DiffdetError(f"steps times boxes must not exceed {MAX_CANDIDATES}; lower one, or use ensemble 'last'")
        shape = (self.boxes, *self.manifest.state_shape)
        if self.first_draw is not None and (self.first_draw.shape != shape or not np.isfinite(self.first_draw).all()):
            raise DiffdetError(f"noise must be finite and shaped {shape}; its shape is {self.first_draw.shape}")

    def __str__(self) -> str:
        return f"steps {self.steps}, boxes {self.boxes}, seed {self.seed}, ensemble {self.ensemble}"

    def tiling(self, shape: tuple[int, ...]) -> Tiling:
        return Tiling.for_model(shape, self.manifest.resize, self.manifest.upright, self.tile, self.overlap)

    def for_tile(self, shape: tuple[int, ...]) -> "Settings":
        """These settings with the boxes that a tile of this shape gets."""
        if not self.follows_image:
            return self
        boxes = boxes_for(self.manifest, self.manifest.resize.canvas(shape))
        return replace(self, boxes=min(boxes, MAX_CANDIDATES // self.pooled_steps))

    def with_resize(self, rule: Resize) -> "Settings":
        return replace(self, manifest=replace(self.manifest, resize=rule))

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
        noise = _seeded_noise(self.seed, (self.steps + 1, self.boxes, *self.manifest.state_shape))
        if self.first_draw is None:
            return noise
        return np.concatenate([self.first_draw[None], noise[1:]])

    @functools.cached_property
    def coefficients(self) -> np.ndarray:
        return ddim_coefficients(self.steps, self.manifest.timesteps or TIMESTEPS)
