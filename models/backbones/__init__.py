"""Backbones. Each takes normalised NCHW pixels and returns its maps, finest first."""

import timm
import torch
from timm.models.resnet import BasicBlock
from torch import nn

from ...errors import DiffdetError, first_line
from .lsknet import LSKNet
from .pkinet import PKINet
from .swin import Swin

RERESNET, SWIN, LSKNET, PKINET = "reresnet50", "swin_b", "lsknet_t", "pkinet_t"
WITHOUT_WEIGHTS = (RERESNET, LSKNET, PKINET)
"""timm has no ImageNet weights for these."""

# The backbones that are defined in this package. Any other comes from timm.
_CLASSES: dict[str, type[Swin | LSKNet | PKINet]] = {SWIN: Swin, LSKNET: LSKNet, PKINET: PKINet}
_TIMM_NAMES = {"resnet50": "resnet50.tv_in1k", "resnet101": "resnet101.tv_in1k", RERESNET: "resnet50"}
_SWIN_WEIGHTS = "swin_base_patch4_window7_224.ms_in22k"


def _from_timm(name: str, strides: tuple[int, ...], pretrained: bool) -> tuple[nn.Module, list[int]]:
    # A name can come from a checkpoint, and timm would follow a "hf-hub:" or "local-dir:" prefix.
    if not timm.is_model(name) or ":" in name:
        built_in = ", ".join([*_CLASSES, RERESNET])
        raise DiffdetError(f"there is no backbone called {name!r}; choose {built_in} or one of timm.list_models()")
    with torch.device("meta"):
        available = timm.create_model(name, features_only=True).feature_info.reduction()  # type: ignore[operator,union-attr]
    if not set(strides) <= set(available):
        raise DiffdetError(f"the backbone {name} has strides {available}; choose one with {list(strides)}")
    indices = [available.index(stride) for stride in strides]
    body = timm.create_model(name, features_only=True, out_indices=indices, pretrained=pretrained)
    return body, body.feature_info.channels()  # type: ignore[operator,union-attr]


def build_backbone(name: str, strides: tuple[int, ...], pretrained: bool) -> tuple[nn.Module, list[int]]:
    """Return the backbone up to the last of `strides`, and the number of channels of each of its maps."""
    try:
        if name not in _CLASSES:
            return _from_timm(_TIMM_NAMES.get(name, name), strides, pretrained and name not in WITHOUT_WEIGHTS)
        if strides != (4, 8, 16, 32)[: len(strides)]:
            raise DiffdetError(f"the backbone {name} has the strides 4, 8, 16 and 32, not {list(strides)}")
        body = _CLASSES[name](len(strides))
        if pretrained and isinstance(body, Swin):
            body.load_classifier(timm.create_model(_SWIN_WEIGHTS, pretrained=True).state_dict())
        return body, list(body.WIDTHS[: len(strides)])
    except (OSError, RuntimeError) as error:
        raise DiffdetError(
            f"cannot load the backbone {name} ({first_line(error)}); choose another, or start from --init"
        ) from error


def _is_basic_resnet(body: nn.Module) -> bool:
    stem, blocks = getattr(body, "conv1", None), getattr(body, "layer1", None)
    if not isinstance(stem, nn.Conv2d) or not isinstance(blocks, nn.Sequential):
        return False
    return all(type(block) is BasicBlock and not block.se for block in blocks)


def narrow(body: nn.Module, widths: list[int], narrower: tuple[int, ...]) -> None:
    """Replace the layers of a ResNet of basic blocks, whose levels have `widths`, by narrower, untrained ones."""
    if not _is_basic_resnet(body):
        raise DiffdetError("only a ResNet-18 or ResNet-34 can be pruned; leave out --prune")
    if len(narrower) != len(widths):
        raise DiffdetError(f"the backbone's levels have the widths {widths}; give --prune one number for each")
    channels = {3: 3, **dict(zip(widths, narrower, strict=True))}
    for name, layer in list(body.named_modules()):
        if isinstance(layer, nn.Conv2d):
            inputs, outputs = channels[layer.in_channels], channels[layer.out_channels]
            conv = nn.Conv2d(inputs, outputs, layer.kernel_size, layer.stride, layer.padding, bias=False)  # type: ignore[arg-type]
            body.set_submodule(name, conv)
        elif isinstance(layer, nn.BatchNorm2d):
            body.set_submodule(name, nn.BatchNorm2d(channels[layer.num_features]))


def first_layers(body: nn.Module) -> list[nn.Module]:
    """Return the stem and the layers that make the first map, which training may freeze."""
    if isinstance(body, Swin | LSKNet | PKINet):
        return body.first_layers()
    first = body.feature_info.module_name()[0].replace(".", "_")  # type: ignore[operator,union-attr]
    names = [name for name, _ in body.named_children()]
    return list(body.children())[: names.index(first) + 1] if first in names else []
