"""Named pairs of a network and a way to train it."""

import math
from dataclasses import dataclass

from ..models.spec import ModelSpec, PoolSpec, StageSpec


@dataclass(frozen=True)
class Recipe:
    """How to train. The defaults are the paper's."""

    epochs: int = 24
    iterations: int | None = None  # replaces `epochs`
    batch: int = 4
    rate: float = 4e-5
    weight_decay: float = 1e-4
    warmup: int = 500
    cosine: bool = False  # otherwise the rate falls tenfold at 16/24 and 22/24 of the way
    freeze: bool = True  # the backbone's first level and its batch statistics
    boxes: int = 300
    top_k: int = 4  # predictions matched to each object
    iou_targets: bool = False  # a matched prediction's target score is its IoU, not 1
    crop: int | None = None  # train on turned, scaled and shaded crops; otherwise flip whole images
    seed: int = 0

    def length(self, images: int) -> int:
        """The number of iterations."""
        return self.iterations or math.ceil(self.epochs * images / self.batch)

    def rate_at(self, iteration: int, length: int) -> float:
        done = iteration / length
        decay = (1 + math.cos(math.pi * done)) / 2 if self.cosine else 0.1 ** ((done >= 16 / 24) + (done >= 22 / 24))
        return self.rate * decay * min(1.0, (1 + 2 * iteration / self.warmup) / 3)


PRESETS = {
    "paper": (ModelSpec(), Recipe()),
    "small": (
        ModelSpec(
            backbone="resnet18.a1_in1k",
            pool=PoolSpec(strides=(4, 8, 16), bins=5, finest=32.0),
            stage=StageSpec(width=96, heads=3, dynamic=16, feedforward=384),
            conditions=500,
            nms=0.3,
            enlarge=False,
        ),
        Recipe(
            iterations=8000,
            batch=8,
            rate=1e-3,
            weight_decay=0.05,
            warmup=300,
            cosine=True,
            freeze=False,
            boxes=128,
            iou_targets=True,
            crop=320,
        ),
    ),
}
