"""The options that a caller may pass to a detector, and the checked `Settings` that they become."""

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

_READ_OPTION_NAMES = tuple(option.name for option in fields(ReadOptions))
_MIN_SCALE, _MAX_SCALE = 0.125, 16


class Options(TypedDict, total=False):
    """The keywords that calling a `Detector`, and its `stream`, `steps` and `watch`, accept. None means the default."""

    steps: int | None
    """The number of DDIM steps; by default the bundle's."""
    boxes: int | None
    """The number of noisy boxes per image or tile; by default the bundle's, and more for a large or crowded image.

    A model with learnt boxes, such as Sparse R-CNN, accepts only the number that it was trained with.
    """
    seed: int | None
    """The seed of the noise, which is the same for every image; by default 0."""
    score: float | None
    """The lowest score that is returned; by default the bundle's. With 0, all that survives NMS is returned."""
    classes: str | int | Sequence[str | int] | None
    """The classes to return, by name or by label; by default all."""
    nms: float | None
    """The IoU above which a detection suppresses a weaker one of its class; by default the bundle's."""
    ensemble: str | None
    """Whether NMS gets the boxes of "all" steps or only of the "last"; by default as the bundle says."""
    noise: ArrayLike | None
    """Standard-normal values to start from instead of the seed's first draw, shaped (boxes, *state_shape)."""
    scale: float | None
    """Detect as if the image had been resampled by this factor, such as 4 for pixels 4 times too coarse."""
    tile: int | None
    """The side of a tile in pixels, or 0 for no tiling. By default, an image well beyond the model's tile is tiled."""
    overlap: int | None
    """The least overlap of neighbouring tiles in pixels; by default 200 for a tile of 1024, and in proportion."""
    bands: Sequence[int] | None
    """One band to take as grey, or three to take as red, green and blue. Bands are counted from 1."""
    levels: Sequence[float] | None
    """The two pixel values that become 0 and 255. By default they are measured, for an image of more than 8 bits."""
    encoding: str | None
    """What the values of an image of more than 8 bits are: "linear", "power" or "decibels"; by default inferred."""


@functools.lru_cache(8)
def _seeded_noise(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return standard-normal noise. Equal calls share one array, so a GPU can tell that it has it already."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _with_nms(manifest: Manifest, threshold: float) -> Manifest:
    """Return the manifest with another NMS threshold."""
    check_between("nms", threshold, 0, 1)
    manifest = replace(manifest, nms=float(threshold))
    if manifest.cross_class_nms is None:
        return manifest
    # Cross-class NMS also compares boxes of one class, so a lower threshold there would overrule the caller's.
    return replace(manifest, cross_class_nms=max(manifest.cross_class_nms, manifest.nms))


def _labels_of(wanted: str | int | Sequence[str | int], classes: tuple[str, ...]) -> tuple[int, ...]:
    """Return the sorted labels of the wanted classes.

    Names are compared as a dataset's are, so their spelling may vary. Digits that are no class's name are a label.
    """
    from ..data.labels import class_key  # imported late, since that package loads every reader of labels

    labels: set[int] = set()
    entries = [wanted] if isinstance(wanted, str | int | numbers.Number) else wanted
    for entry in entries:
        matches = []
        if isinstance(entry, str):
            matches = [label for label, name in enumerate(classes) if class_key(name) == class_key(entry)]
        if matches:
            labels.update(matches)
        elif str(entry).isdecimal() and int(str(entry)) < len(classes):
            labels.add(int(str(entry)))
        else:
            raise DiffdetError(f"this model has no class {entry!r}; choose from {', '.join(classes)}")
    if not labels:
        raise DiffdetError("classes is empty; name one at least, or leave it out for all")
    return tuple(sorted(labels))


def _with_scale(manifest: Manifest, scale: float, tile: int | None) -> Manifest:
    """Return the manifest with a resize rule that also resamples by `scale`."""
    check_between("scale", scale, _MIN_SCALE, _MAX_SCALE)
    if scale == 1:
        return manifest
    if (tile or manifest.resize.tile_side) / scale > MAX_SIDE:
        raise DiffdetError(f"at scale {scale}, a tile would cover over {MAX_SIDE} pixels a side; lower tile")
    return replace(manifest, resize=ScaledResize.of(manifest.resize, float(scale)))


def boxes_for(manifest: Manifest, canvas: tuple[int, int]) -> int:
    """Return the default number of boxes for a padded input of (height, width).

    It is the bundle's number for each tile's worth of area. The area is rounded, so that only a few counts occur.
    """
    rule = manifest.resize
    if not manifest.boxes_follow_image or not rule.tile:
        return manifest.boxes
    tiles = max(1, round(canvas[0] * canvas[1] / rule.tile_side**2))
    return min(MAX_BOXES, manifest.boxes * tiles)


@dataclass(frozen=True)
class Settings:
    """A caller's checked options with the defaults filled in, and the noise and schedule that they imply."""

    manifest: Manifest
    steps: int
    boxes: int
    seed: int = 0
    score: float = 0.0
    ensemble: str = "all"
    first_draw: np.ndarray | None = field(default=None, repr=False)  # the caller's `noise`
    tile: int | None = None
    overlap: int | None = None
    read_options: ReadOptions = field(default_factory=ReadOptions)
    follows_image: bool = False  # nobody chose `boxes`, so a large image gets more, and a crowded one is split
    labels: tuple[int, ...] | None = None  # the classes to return; None for all
    scale: float = 1.0  # `manifest.resize` applies it; `tile` and `overlap` count resampled pixels

    @classmethod
    def of(cls, manifest: Manifest, options: Options) -> "Settings":
        """Check the options against the model, and take what they leave out from its manifest."""
        unknown = options.keys() - Options.__annotations__.keys()
        if unknown:
            raise TypeError(f"there is no option {min(unknown)!r}; choose from {', '.join(Options.__annotations__)}")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        read_options = ReadOptions(**{name: given.pop(name) for name in _READ_OPTION_NAMES if name in given})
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
        if "scale" in given:
            manifest = _with_scale(manifest, given["scale"], given.get("tile"))
        follows_image = "boxes" not in given and manifest.boxes_follow_image
        for name in ("steps", "boxes", "ensemble", "score"):
            given.setdefault(name, getattr(manifest, name))
        return cls(manifest, read_options=read_options, follows_image=follows_image, **given)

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
        """Return how an image of this shape is cut into tiles, in the image's pixels.

        With a `scale`, each tile is resampled as it enters the model, so the whole scene never is.
        """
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

    def filter_classes(self, detections: Detections) -> Detections:
        """Keep only the classes that the caller asked for.

        Call it after all suppression, so that a class's detections do not depend on which other classes are kept.
        """
        if self.labels is None:
            return detections
        return detections[np.isin(detections.labels, self.labels)]

    def for_tile(self, shape: tuple[int, ...]) -> "Settings":
        """Return these settings with the number of boxes that a tile of this shape gets."""
        if not self.follows_image:
            return self
        boxes = boxes_for(self.manifest, self.manifest.resize.canvas(shape))
        return replace(self, boxes=min(boxes, MAX_CANDIDATES // self.pooled_steps))

    def with_resize(self, rule: Resize) -> "Settings":
        """Return these settings with another rule for resizing images."""
        return replace(self, manifest=replace(self.manifest, resize=rule))

    @property
    def pooled_steps(self) -> int:
        """The number of steps, counted from the last, whose boxes reach NMS."""
        return self.steps if self.ensemble == "all" else 1

    @property
    def groups(self) -> int:
        """The number of groups in which top-k selection runs: one per pooled step, or one for all of them.

        From each group, NMS gets as many (box, class) pairs as the group has boxes.
        """
        return 1 if self.manifest.joint_top else self.pooled_steps

    @functools.cached_property
    def noise(self) -> np.ndarray:
        """The noise, shaped (steps + 1, boxes, *state_shape): the first state, and then a draw for each step.

        Every image gets the same noise, so its result cannot depend on the other images of its batch.
        """
        noise = _seeded_noise(self.seed, (self.steps + 1, self.boxes, *self.manifest.state_shape))
        if self.first_draw is None:
            return noise
        return np.concatenate([self.first_draw[None], noise[1:]])

    @functools.cached_property
    def coefficients(self) -> np.ndarray:
        """The DDIM schedule, shaped (steps, 4): each step's timestep, a, b and sigma."""
        return ddim_coefficients(self.steps, self.manifest.timesteps or TIMESTEPS)
