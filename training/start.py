"""The model that a run starts from."""

from torch import nn

from ..models.backbones import first_layers
from ..models.base import Model
from ..models.families import build_model
from ..models.spec import ModelSpec


def _class_layers(model: Model) -> list[str]:
    towers = {name for name, _ in model.named_modules() if name.endswith("classify")}
    last = {tower: name for tower in towers for name, _ in model.named_modules() if name.startswith(tower)}
    return [f"{name}.{part}" for name in last.values() for part in ("weight", "bias")]


def initial_model(spec: ModelSpec, init: Model | None) -> Model:
    """An ImageNet backbone under a new head, or a copy of `init` that keeps the classes it shares."""
    model = build_model(spec, pretrained=init is None)
    if init is not None:
        weights, fresh = init.state_dict(), model.state_dict()
        known = {name.lower(): row for row, name in enumerate(init.spec.classes)}
        for key in _class_layers(model):
            for row, name in enumerate(spec.classes):
                if name.lower() in known:
                    fresh[key][row] = weights[key][known[name.lower()]]
            weights[key] = fresh[key]
        model.load_state_dict(weights)
    return model


def freeze(model: Model) -> None:
    """Fix the backbone up to its first level, and all of its batch statistics."""
    for layer in first_layers(model.pyramid.body):
        layer.requires_grad_(False)
    for module in model.pyramid.body.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.eval()
