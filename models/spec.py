"""Typed descriptions of a network: enough to rebuild it before loading its weights."""

from dataclasses import dataclass
from typing import Any

from ..geometry.resize import Resize
from ..plugins.kernels import PoolSpec

REDIFFDET, BASELINE = "rediffdet", "rediffdet-baseline"
DIFFUSIONDET, DIFFUSIONDET_MMDET, DIFFUSIONDET_O = "diffusiondet", "diffusiondet-mmdet", "diffusiondet-o"
SPARSE_RCNN = "sparse-rcnn"


@dataclass(frozen=True)
class StageSpec:
    """One refinement stage. The defaults are those of every published model."""

    width: int = 256  # also the pyramid's channels
    heads: int = 8
    dynamic: int = 64  # channels between the two per-box products
    feedforward: int = 2048
    class_layers: int = 1
    box_layers: int = 3
    reach: float = 0.0  # pixels: the width of a Gaussian by which attention fades with distance; 0 is no fading


@dataclass(frozen=True)
class ModelSpec:
    """A model of any family. The defaults are the ReDiffDet paper's, on a ResNet-50."""

    classes: tuple[str, ...] = ()
    family: str = REDIFFDET
    backbone: str = "resnet50"
    pool: PoolSpec = PoolSpec()  # noqa: RUF009  it is frozen
    stage: StageSpec = StageSpec()
    stages: int = 4
    signal_scale: float = 2.0
    renewal: float = 0.5  # a box that scores no more than this starts again from noise
    steps: int = 1  # the default at inference
    boxes: int = 300  # the default at inference
    ensemble: str = "all"  # the default at inference
    nms: float = 0.5
    cross_class_nms: float | None = None  # above this IoU a detection also suppresses a weaker one of another class
    score: float = 0.3  # the default threshold
    resize: Resize = Resize()  # noqa: RUF009  it is frozen
    pixel_mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    pixel_std: tuple[float, ...] = (58.395, 57.12, 57.375)
    widths: tuple[int, ...] = ()  # a pruned ResNet's channels at each level; empty for the backbone's own
    output_kernel: int = 3  # of the pyramid's output convolutions
    # ReDiffDet only:
    encoder_width: int = 0  # 0 stands for the pyramid's width
    conditions: int = 1000  # conditional boxes kept; further rows of the state reuse them
    points: int = 8

    @property
    def upright(self) -> bool:
        return self.family in (DIFFUSIONDET, DIFFUSIONDET_MMDET, SPARSE_RCNN)

    @property
    def learnt_boxes(self) -> bool:
        """Whether the starting boxes are weights, so that `boxes` is their number and not a default."""
        return self.family == SPARSE_RCNN

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ModelSpec":
        """Rebuild a specification from its `dataclasses.asdict`, as read back from JSON."""
        values = _lists_to_tuples(fields)
        values["pool"] = PoolSpec(**_lists_to_tuples(fields["pool"]))
        values["stage"] = StageSpec(**_lists_to_tuples(fields["stage"]))
        values["resize"] = Resize(**_lists_to_tuples(fields["resize"]))
        return cls(**values)


def _lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


FIVE_LEVELS = PoolSpec(strides=(4, 8, 16, 32, 64))
_COCO = Resize(1333, 800, antialias=True)
PUBLISHED = {
    BASELINE: ModelSpec(family=BASELINE, pool=FIVE_LEVELS, stages=6, boxes=900, nms=0.6),
    DIFFUSIONDET_O: ModelSpec(family=DIFFUSIONDET_O, pool=FIVE_LEVELS, stages=6, boxes=900, nms=0.6),
    DIFFUSIONDET: ModelSpec(family=DIFFUSIONDET, stages=6, boxes=500, resize=_COCO),
    DIFFUSIONDET_MMDET: ModelSpec(family=DIFFUSIONDET_MMDET, stages=6, boxes=500, resize=_COCO),
    SPARSE_RCNN: ModelSpec(family=SPARSE_RCNN, stages=6, boxes=100, nms=1.0, resize=Resize(1333, 800)),  # no NMS
}
"""The settings of the authors' main configurations."""
