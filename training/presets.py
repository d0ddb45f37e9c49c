"""Named pairs of a network and a way to train it."""

import math
from dataclasses import dataclass, replace

from ..errors import DiffdetError
from ..geometry.resize import Resize
from ..models.backbones import RERESNET
from ..models.spec import (
    DIFFUSIONDET,
    DIFFUSIONDET_MMDET,
    DIFFUSIONDET_O,
    PUBLISHED,
    REDIFFDET,
    ModelSpec,
    PoolSpec,
    StageSpec,
)


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are the ReDiffDet paper's."""

    epochs: int = 24
    iterations: int | None = None  # replaces `epochs`
    batch: int = 4
    learning_rate: float = 4e-5
    weight_decay: float = 1e-4
    muon: bool = False  # orthogonal updates for the hidden matrices
    warmup: int = 500
    warmup_from: float = 1 / 3
    drops: tuple[float, ...] = (16 / 24, 22 / 24)  # shares of the run at which the rate falls tenfold; none is a cosine
    freeze: bool = True  # the backbone's first level and its batch statistics, if it was pretrained
    boxes: int = 300
    weights: tuple[float, float, float] = (2.0, 2.0, 5.0)  # class, L1, overlap: of the losses and the matching costs
    top_k: int = 4  # ReDiffDet: the decoder's predictions that are matched to each object
    iou_targets: bool = False  # ReDiffDet: a matched prediction's target score follows its IoU, and is not 1
    rollout: bool = False  # ReDiffDet: diffuse the model's own guesses, as sampling does, and not the objects
    rollout_steps: int = 3  # 2 or 3
    federated: int = 0  # DiffusionDet: the classes that each batch is scored on; 0 is all
    repeat_below: float = 0.0  # repeat images of classes that appear in a smaller share of the images
    repeat_crowded: float = 0.0  # repeat an image by its number of objects to this power, and by its area
    crop: int | None = None  # train on turned, scaled and shaded crops of this side
    zoom: float = 1.0  # the most that a crop is enlarged, beyond a slight change of scale
    stitched: float = 0.0  # the share of crops that are put together from two images
    scales: bool = False  # otherwise, on DETR's random sizes and crops; with neither, on flipped whole images
    holdout: float = 0.0  # the share of the images that is kept apart to choose the score threshold
    seed: int = 0

    def length(self, images: int) -> int:
        """The number of iterations."""
        return self.iterations or math.ceil(self.epochs * images / self.batch)

    def learning_rate_at(self, iteration: int, length: int) -> float:
        done = iteration / length
        decay = 0.1 ** sum(done >= drop for drop in self.drops) if self.drops else (1 + math.cos(math.pi * done)) / 2
        return (
            self.learning_rate * decay * min(1.0, self.warmup_from + (1 - self.warmup_from) * iteration / self.warmup)
        )


def with_backbone(spec: ModelSpec, backbone: str) -> ModelSpec:
    """ReDiffDet pools with RiRoIAlign exactly when its backbone has fields of rotations."""
    orientations = 8 if backbone == RERESNET and spec.family == REDIFFDET else 1
    return replace(spec, backbone=backbone, pool=replace(spec.pool, orientations=orientations))


def for_fine_tuning(trained: ModelSpec, preset: ModelSpec, recipe: Recipe) -> ModelSpec:
    """A trained network's specification, without the defaults that further training outdates."""
    spec = replace(trained, score=preset.score)
    if recipe.rollout and trained.family == REDIFFDET:  # the recipe decides how the model is best sampled
        sampling = ("steps", "boxes", "ensemble", "cross_class_nms")
        spec = replace(spec, **{name: getattr(preset, name) for name in sampling})
    return spec


_SMALL = ModelSpec(
    backbone="resnet18.a1_in1k",
    pool=PoolSpec(strides=(4, 8, 16), bins=5, finest=32.0),
    stage=StageSpec(width=96, heads=3, dynamic=16, feedforward=384, box_layers=1, reach=48.0),
    stages=1,  # further steps do what further stages would, and can be given up for speed
    signal_scale=8.0,  # so that a step's boxes outlast the noise that is added to them
    renewal=0.0,  # a renewed box would only start from the same conditional box again
    steps=2,
    boxes=200,
    ensemble="last",  # pooled, every step's false alarms would stay
    nms=0.2,
    cross_class_nms=0.5,
    resize=Resize(enlarge=False, tile=640),
)
_COCO = Recipe(
    iterations=450_000,
    batch=16,
    learning_rate=2.5e-5,
    warmup=1000,
    warmup_from=0.01,
    drops=(350 / 450, 420 / 450),
    boxes=500,
    weights=(2.0, 5.0, 2.0),
    scales=True,
)
PRESETS = {
    "small": (
        _SMALL,
        Recipe(
            iterations=8000,
            batch=8,
            learning_rate=1e-3,
            weight_decay=0.05,
            warmup=300,
            warmup_from=0.1,
            drops=(),
            freeze=False,
            muon=True,
            boxes=128,
            weights=(6.0, 2.0, 5.0),
            rollout=True,
            rollout_steps=2,
            repeat_below=0.8,
            top_k=16,
            iou_targets=True,
            crop=320,
            zoom=2.0,
            stitched=0.5,
            repeat_crowded=0.4,
            holdout=0.05,
        ),
    ),
    "paper": (with_backbone(ModelSpec(), RERESNET), Recipe()),
    "diffusiondet-o": (PUBLISHED[DIFFUSIONDET_O], Recipe(learning_rate=2.5e-5, boxes=900)),
    "coco": (PUBLISHED[DIFFUSIONDET], _COCO),
    "lvis": (
        PUBLISHED[DIFFUSIONDET],
        replace(_COCO, iterations=270_000, drops=(210 / 270, 250 / 270), federated=50, repeat_below=0.001),
    ),
}
FINE_TUNING_PRESETS = {
    REDIFFDET: "small",
    DIFFUSIONDET: "coco",
    DIFFUSIONDET_MMDET: "coco",
    DIFFUSIONDET_O: "diffusiondet-o",
}
"""The families that can be trained, each with the preset whose recipe fine-tunes it."""


def check_trainable(spec: ModelSpec) -> None:
    if spec.family not in FINE_TUNING_PRESETS:
        raise DiffdetError(
            f"a {spec.family} model can be exported but not trained; leave out --init and use a --preset"
        )
