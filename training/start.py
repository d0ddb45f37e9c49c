"""The model that a run starts from."""

from dataclasses import replace

from torch import nn

from ..data.labels import class_key
from ..models.backbones import first_layers
from ..models.base import Model
from ..models.families import build_model
from ..models.rediffdet import ReDiffDet
from ..models.spec import ModelSpec
from .batches import Batches, View
from .pruning import prune

_PRUNING_VIEWS = 96
_PRUNING_PIXELS = _PRUNING_VIEWS * 224**2  # enough to fit the widest layer, in about 2 GB


def _class_layers(model: Model) -> list[str]:
    """The names of the weights and biases that have a row for each class."""
    towers = {name for name, _ in model.named_modules() if name.endswith("classify")}
    last = {tower: name for tower in towers for name, _ in model.named_modules() if name.startswith(tower)}
    return [f"{name}.{part}" for name in last.values() for part in ("weight", "bias")]


def _with_classes(init: Model, classes: tuple[str, ...]) -> Model:
    """A copy of `init` for these classes. Those that it knows keep their weights."""
    model = build_model(replace(init.spec, classes=classes))
    weights, fresh = init.state_dict(), model.state_dict()
    known = {class_key(name): row for row, name in enumerate(init.spec.classes)}
    for key in _class_layers(model):
        for row, name in enumerate(classes):
            if class_key(name) in known:
                fresh[key][row] = weights[key][known[class_key(name)]]
        weights[key] = fresh[key]
    model.load_state_dict(weights)
    return model


def _pruned(model: Model, spec: ModelSpec, batches: Batches) -> Model:
    """`model`, pruned to `spec` on the run's first images."""
    assert isinstance(model, ReDiffDet)
    views: list[View] = []
    pixels = 0
    while pixels < _PRUNING_PIXELS and len(views) < _PRUNING_VIEWS:
        views.append(batches.view(len(views)))
        pixels += views[-1].image.size // 3
    batch = batches.collate(views)
    return prune(model, spec, batch.images, batch.sizes)


def initial_model(spec: ModelSpec, init: Model | None, batches: Batches) -> Model:
    """An ImageNet backbone under a new head, or a copy of `init`, which is pruned if `spec` is narrower."""
    if init is None:
        return build_model(spec, pretrained=True)
    model = _with_classes(init, spec.classes)
    if spec.widths != init.spec.widths:
        return _pruned(model, spec, batches)
    model.spec = spec
    return model


def freeze(model: Model) -> None:
    """Fix the backbone up to its first level, and all of its batch statistics."""
    for layer in first_layers(model.pyramid.body):
        layer.requires_grad_(False)
    for module in model.pyramid.body.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.eval()
