"""Typed descriptions of a network: enough to rebuild it before loading its weights."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PoolSpec:
    """Multi-level RoIAlign."""

    strides: tuple[int, ...] = (4, 8, 16, 32)
    bins: int = 7  # per axis
    samples: int = 2  # per bin and axis; 0 is adaptive, about one per cell
    finest: float = 56.0  # a box leaves the first level when sqrt(w * h) reaches twice this
    orientations: int = 1


@dataclass(frozen=True)
class StageSpec:
    """One refinement stage. The defaults are those of every published model."""

    width: int = 256  # also the pyramid's channels
    heads: int = 8
    dynamic: int = 64  # channels between the two per-box products
    feedforward: int = 2048
    class_layers: int = 1
    box_layers: int = 3


@dataclass(frozen=True)
class ModelSpec:
    """A ReDiffDet. The defaults are the paper's, on a ResNet-50."""

    classes: tuple[str, ...] = ()
    family: str = "rediffdet"
    backbone: str = "resnet50.tv_in1k"  # a timm name
    pool: PoolSpec = PoolSpec()
    stage: StageSpec = StageSpec()
    stages: int = 4
    conditions: int = 1000  # conditional boxes kept; further rows of the state reuse them
    points: int = 8
    signal_scale: float = 2.0
    renewal: float = 0.5  # a box that scores no more than this starts again from noise
    boxes: int = 300  # the default at inference
    nms: float = 0.5
    size: int = 1024  # images are scaled to fit this square
    enlarge: bool = True

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ModelSpec":
        pool = PoolSpec(**{**fields["pool"], "strides": tuple(fields["pool"]["strides"])})
        nested = {"classes": tuple(fields["classes"]), "pool": pool, "stage": StageSpec(**fields["stage"])}
        return cls(**{**fields, **nested})
