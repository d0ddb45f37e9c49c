"""Makes a trained ReDiffDet lighter, so that a short training run regains its accuracy.

Each layer keeps the channels that best explain the others. Its weights are then fitted by least squares, from what
the pruned layers before it give, to what the whole network had there (He, Zhang and Sun, ICCV 2017).
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import DiffdetError
from ..models.encoder import ConditionalEncoder
from ..models.pyramid import Pyramid
from ..models.rediffdet import ReDiffDet
from ..models.spec import REDIFFDET, ModelSpec

_RIDGE = 1e-4  # of the inputs' mean power
_CHUNK = 8  # images whose patches are unfolded at once
_ENCODER_SHARE = 2 / 3


def pruned_spec(spec: ModelSpec, widths: Sequence[int]) -> ModelSpec:
    """`spec` with these backbone widths, 1 x 1 pyramid outputs and a narrower encoder."""
    if spec.family != REDIFFDET:
        raise DiffdetError(f"only a ReDiffDet can be pruned, not a {spec.family}; leave out --prune")
    encoder_width = spec.encoder_width or 16 * round(_ENCODER_SHARE * spec.stage.width / 16)
    return replace(spec, widths=tuple(widths), output_kernel=1, encoder_width=encoder_width)


def _rows(maps: Tensor) -> Tensor:
    """Maps (batch, channels, h, w) as (cells, channels)."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)


def best_channels(maps: Sequence[Tensor], count: int) -> Tensor:
    """Greedily, the `count` channels from which a linear map best restores all of them."""
    covariance = torch.stack([torch.cov(_rows(level).T) for level in maps]).sum(0).double()
    if count > len(covariance):
        raise DiffdetError(f"a layer of {len(covariance)} channels cannot be pruned to {count}; lower --prune")
    floor = 1e-9 * covariance.trace() + 1e-30
    chosen: list[int] = []
    for _ in range(count):
        gain = covariance.square().sum(0) / (covariance.diagonal().abs() + floor)
        gain[chosen] = -1
        chosen.append(int(gain.argmax()))
        column = covariance[chosen[-1]]
        covariance = covariance - torch.outer(column, column) / (column[chosen[-1]] + floor)
    return torch.tensor(sorted(chosen))


def _least_squares(conv: nn.Conv2d, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The weight and bias with which `conv` best turns each of `inputs` into its target."""
    size = conv.weight[0].numel() + 1
    gram, moments = torch.zeros(size, size).double(), torch.zeros(size, conv.out_channels).double()
    for source, target in zip(inputs, targets, strict=True):
        for given, wanted in zip(source.split(_CHUNK), target.split(_CHUNK), strict=True):
            patches = F.unfold(given, conv.kernel_size, padding=conv.padding, stride=conv.stride)  # type: ignore[arg-type]
            patches = F.pad(patches.transpose(1, 2).flatten(0, 1), (0, 1), value=1.0)
            gram += patches.T @ patches
            moments += patches.T @ _rows(wanted)
    solution = torch.linalg.solve(gram + _RIDGE * gram.diagonal().mean() * torch.eye(size), moments).float()
    return solution[:-1].T.reshape(conv.weight.shape), solution[-1]


def _fit(conv: nn.Module, inputs: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
    """Fit a convolution, and return what it then makes of `inputs`."""
    assert isinstance(conv, nn.Conv2d)
    weight, bias = _least_squares(conv, inputs, targets)
    conv.load_state_dict({"weight": weight, "bias": bias})
    return [conv(source) for source in inputs]


def _fit_normed(conv: nn.Conv2d, norm: nn.BatchNorm2d, source: Tensor, target: Tensor) -> Tensor:
    """Fit a convolution and its batch norm. The filters get unit length, so that all of them learn equally fast."""
    weight, bias = _least_squares(conv, [source], [target])
    scale = weight.flatten(1).norm(dim=1).clamp(min=1e-12)
    conv.weight.copy_(weight / scale[:, None, None, None])
    output = conv(source)
    variance, mean = torch.var_mean(output, (0, 2, 3))
    gain, shift = scale * (variance + norm.eps).sqrt(), bias + scale * mean
    norm.load_state_dict({"weight": gain, "bias": shift, "running_mean": mean, "running_var": variance}, strict=False)
    return norm(output)


def _prune_backbone(whole: Any, slim: Any, pixels: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Fit a ResNet of basic blocks. Returns the whole one's maps and the slim one's.

    The two are timm's feature extractors, whose layers have no static types.
    """
    stem = whole.bn1(whole.conv1(pixels))
    old = whole.maxpool(stem.relu())
    # Shortcuts tie a level's channels together, and the first level's to the stem's.
    kept = best_channels([old, whole.layer1(old)], slim.conv1.out_channels)
    new = slim.maxpool(_fit_normed(slim.conv1, slim.bn1, pixels, stem[:, kept]).relu())
    old_maps, new_maps = [], []
    for name, level in whole.named_children():
        if not name.startswith("layer"):
            continue
        for block, narrow in zip(level, getattr(slim, name), strict=True):
            hidden = block.bn1(block.conv1(old))
            inner = best_channels([hidden.relu()], narrow.conv1.out_channels)
            new_hidden = _fit_normed(narrow.conv1, narrow.bn1, new, hidden[:, inner]).relu()
            if block.downsample:
                kept = best_channels([level(old)], narrow.conv2.out_channels)
                old = block.downsample(old)
                new = _fit_normed(narrow.downsample[0], narrow.downsample[1], new, old[:, kept])
            total = old + block.bn2(block.conv2(hidden.relu()))
            new = (new + _fit_normed(narrow.conv2, narrow.bn2, new_hidden, total[:, kept] - new)).relu()
            old = total.relu()
        old_maps.append(old)
        new_maps.append(new)
    return old_maps, new_maps


def _prune_pyramid(whole: Pyramid, slim: Pyramid, pixels: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Fit the backbone and then the pyramid, from its coarsest level. Returns both networks' levels."""
    old_maps, new_maps = _prune_backbone(whole.body, slim.body, pixels)
    old = new = None
    for level in reversed(range(len(old_maps))):
        old = whole.project(whole.lateral[level], old_maps[level], old)
        coarser = torch.zeros_like(old) if new is None else F.interpolate(new, scale_factor=2)
        new = coarser + _fit(slim.lateral[level], [new_maps[level]], [old - coarser])[0]
        old_maps[level] = whole.output[level](old)
        new_maps[level] = _fit(slim.output[level], [new], [old_maps[level]])[0]
    return old_maps, new_maps


def _prune_encoder(whole: ConditionalEncoder, slim: ConditionalEncoder, old: list[Tensor], new: list[Tensor]) -> None:
    for conv, narrow in zip(whole.tower[::2], slim.tower[::2], strict=True):
        targets = [conv(level) for level in old]
        assert isinstance(narrow, nn.Conv2d)
        old = [target.relu() for target in targets]
        kept = best_channels(old, narrow.out_channels)
        new = [fitted.relu() for fitted in _fit(narrow, new, [target[:, kept] for target in targets])]
    for name in ("classify", "regress"):
        layer, narrow = whole.get_submodule(name), slim.get_submodule(name)
        assert isinstance(narrow, nn.Linear)
        targets = [layer(level.movedim(1, -1)).movedim(-1, 1) for level in old]
        weight, bias = _least_squares(nn.Conv2d(narrow.in_features, narrow.out_features, 1), new, targets)
        narrow.load_state_dict({"weight": weight.flatten(1), "bias": bias})


@torch.no_grad()
def prune(model: ReDiffDet, spec: ModelSpec, images: Tensor, sizes: Tensor) -> ReDiffDet:
    """A model of the narrower `spec` that gives nearly what `model` gives on images (batch, H, W, 3)."""
    whole, slim = copy.deepcopy(model).eval(), ReDiffDet(spec).eval()
    slim.time, slim.stages = whole.time, whole.stages
    old, new = _prune_pyramid(whole.pyramid, slim.pyramid, whole.pyramid.normalise(images, sizes))
    _prune_encoder(whole.encoder, slim.encoder, old[1:], new[1:])
    return slim
