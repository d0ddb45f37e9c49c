"""Builds the model that a specification describes."""

from . import spec as names
from .base import Model
from .baseline import Baseline
from .diffusiondet import DiffusionDet
from .rediffdet import ReDiffDet
from .sparse_rcnn import SparseRCNN

_FAMILIES: dict[str, type[ReDiffDet | Baseline | DiffusionDet | SparseRCNN]] = {
    names.REDIFFDET: ReDiffDet,
    names.BASELINE: Baseline,
    names.DIFFUSIONDET: DiffusionDet,
    names.DIFFUSIONDET_MMDET: DiffusionDet,
    names.DIFFUSIONDET_O: DiffusionDet,
    names.SPARSE_RCNN: SparseRCNN,
}


def build_model(spec: names.ModelSpec, pretrained: bool = False) -> Model:
    """Build an untrained model. With `pretrained`, its backbone starts from ImageNet weights if there are any."""
    return _FAMILIES[spec.family](spec, pretrained)
