"""The model that a run starts from."""

from torch import nn

from ..models.rediffdet import ReDiffDet
from ..models.spec import ModelSpec


def _class_layers(model: ReDiffDet) -> list[str]:
    towers = {name for name, _ in model.named_modules() if name.endswith("classify")}
    last = {tower: name for tower in towers for name, _ in model.named_modules() if name.startswith(tower)}
    return [f"{name}.{part}" for name in last.values() for part in ("weight", "bias")]


def initial_model(spec: ModelSpec, init: ReDiffDet | None) -> ReDiffDet:
    """An ImageNet backbone under a new head, or a copy of `init` that keeps the classes it shares."""
    model = ReDiffDet(spec, pretrained=init is None)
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


def freeze(model: ReDiffDet) -> None:
    """Fix the backbone up to its first level, and all of its batch statistics."""
    body = model.pyramid.body
    first_level = body.feature_info.module_name()[0].replace(".", "_")  # type: ignore[operator,union-attr]
    names = [name for name, _ in body.named_children()]
    for name in names[: names.index(first_level) + 1] if first_level in names else []:
        body.get_submodule(name).requires_grad_(False)
    for module in body.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
