"""What a caller may choose for a detection, checked."""

import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from ..data.levels import ReadOptions
from ..data.results import Detections
from ..errors import DiffdetError, check_between, check_whole
from ..geometry.diffusion import TIMESTEPS, ddim_coefficients
from ..geometry.resize import Resize
from ..geometry.scaling import ScaledResize
from ..geometry.tiles import Tiling, check_tiles, default_tile
from ..plugins.kernels import MAX_CANDIDATES
from . import ENSEMBLES
from .bundle.manifest import MAX_BOXES, MAX_SIDE, MAX_STEPS, Manifest

_READING = tuple(choice.name for choice in fields(ReadOptions))
_SCALES = (0.125, 16)


class Options(TypedDict, total=False):
    """The keywords of every way of detecting. None stands for the default."""

    steps: int | None
    """DDIM steps; by default the bundle's."""
    boxes: int | None
    """Noisy boxes per image or tile; by default the bundle's, and more for a large or crowded image.

    A model with learnt boxes, such as Sparse R-CNN, takes only its own number.
    """
    seed: int | None
    """Of the noise, which is the same for every image; by default 0."""
    score: float | None
    """The lowest score returned, by default the bundle's; 0 gives all that survives NMS."""
    classes: str | int | Sequence[str | int] | None
    """The classes returned, by name or by label; by default all."""
    nms: float | None
    """The IoU above which a detection suppresses a weaker one of its class; by default the bundle's."""
    ensemble: str | None
    """With "all" every step is pooled before NMS; "last" takes the last step alone; by default the bundle's."""
    noise: ArrayLike | None
    """A standard-normal first draw to use instead of the seed's, shaped (boxes, ...)."""
    scale: float | None
    """Detect as if the image had been resampled by this factor, such as 4 for pixels 4 times too coarse."""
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


def _with_nms(manifest: Manifest, threshold: float) -> Manifest:
    check_between("nms", threshold, 0, 1)
    manifest = replace(manifest, nms=float(threshold))
    if manifest.cross_class_nms is None:
        return manifest
    # That pass compares all boxes, so a lower threshold there would overrule this one.
    return replace(manifest, cross_class_nms=max(manifest.cross_class_nms, manifest.nms))


def _labels_of(wanted: Any, classes: tuple[str, ...]) -> tuple[int, ...]:
    """A name may be spelt as in any dataset. Digits that are no class's name are a label."""
    from ..data.labels import class_key  # that package loads every reader of labels

    labels: set[int] = set()
    for one in [wanted] if isinstance(wanted, str | numbers.Number) else wanted:
        named = [
            label for label, name in enumerate(classes) if isinstance(one, str) and class_key(name) == class_key(one)
        ]
        if named:
            labels.update(named)
        elif str(one).isdecimal() and int(str(one)) < len(classes):
            labels.add(int(str(one)))
        else:
            raise DiffdetError(f"this model has no class {one!r}; choose from {', '.join(classes)}")
    if not labels:
        raise DiffdetError("classes is empty; name one at least, or leave it out for all")
    return tuple(sorted(labels))


def boxes_for(manifest: Manifest, canvas: tuple[int, int]) -> int:
    """The default boxes on a canvas (h, w): the bundle's for each tile's worth of area, so only a few counts occur."""
    rule = manifest.resize
    if not manifest.boxes_follow_image or not rule.tile:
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
    read_options: ReadOptions = field(default_factory=ReadOptions)
    follows_image: bool = False  # nobody chose `boxes`, so a large image gets more, and a crowded one is split
    labels: tuple[int, ...] | None = None  # of the classes returned
    scale: float = 1.0  # `manifest.resize` applies it; `tile` and `overlap` count resampled pixels

    @classmethod
    def of(cls, manifest: Manifest, options: Options) -> "Settings":
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"there is no option {min(unknown)!r}; choose from {', '.join(Options.__annotations__)}")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        chosen = {name: given.pop(name) for name in _READING if name in given}
        for name in chosen.keys() & {"bands", "levels"}:
            chosen[name] = tuple(np.ravel(chosen[name]).tolist())
        if "noise" in given:
            if manifest.learnt_boxes:
                raise DiffdetError(f"this model is a {manifest.family}, whose boxes are learnt; leave out noise")
            given["first_draw"] = np.array(given.pop("noise"), np.float32, ndmin=1)
            given.setdefault("boxes", len(given["first_draw"]))
        check_tiles(given.get("tile"), given.get("overlap"), manifest.resize)
        if "classes" in given:
            given["labels"] = _labels_of(given.pop("classes"), manifest.classes)
        if "nms" in given:
            manifest = _with_nms(manifest, given.pop("nms"))
        scale = given.get("scale", 1)
        check_between("scale", scale, *_SCALES)
        if scale != 1:
            if (given.get("tile") or manifest.resize.tile_side) / scale > MAX_SIDE:
                raise DiffdetError(f"at scale {scale}, a tile would cover over {MAX_SIDE} pixels a side; lower tile")
            manifest = replace(manifest, resize=ScaledResize.of(manifest.resize, float(scale)))
        follows_image = "boxes" not in given and manifest.boxes_follow_image
        defaults = {name: getattr(manifest, name) for name in ("steps", "boxes", "ensemble", "score")}
        return cls(manifest, read_options=ReadOptions(**chosen), follows_image=follows_image, **{**defaults, **given})

    def __post_init__(self) -> None:
        check_whole("steps", self.steps, 1, MAX_STEPS)
        check_whole("boxes", self.boxes, 1, MAX_BOXES)
        check_whole("seed", self.seed, 0, 2**64 - 1)
        self.manifest.check_boxes(self.boxes)
        if self.steps > 1 and not self.manifest.timesteps:
            start = "learnt" if self.manifest.learnt_boxes else "random"
            raise DiffdetError(
                f"this model is a {self.manifest.family}, which makes one pass over {start} boxes "
                "and has no steps; use 1"
            )
        check_between("score", self.score, 0, 1)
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
        """In the image's own pixels. Each tile is resampled when it enters the model, so the scene never is."""
        rule = self.manifest.resize
        if self.scale == 1:
            return Tiling.for_model(shape, rule, self.manifest.upright, self.tile, self.overlap)
        tile = self.tile
        if tile is None:
            resampled = math.ceil(shape[0] * self.scale), math.ceil(shape[1] * self.scale)
            # Even an upright model tiles: shrinking the image to fit would undo the scale.
            tile = default_tile(resampled, replace(rule, scale=1.0), upright=False)  # type: ignore[call-arg]
        overlap = None if self.overlap is None else max(1, int(self.overlap / self.scale))
        return Tiling.of(shape, int(tile / self.scale), overlap)

    def chosen_classes(self, found: Detections) -> Detections:
        """Call it last, after all suppression, so that a class's detections do not depend on which others are kept."""
        return found if self.labels is None else found[np.isin(found.labels, self.labels)]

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
