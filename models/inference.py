"""Rewrites of a trained network that keep its function and make it faster or smaller."""

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from ..errors import DiffdetError
from ..geometry.diffusion import TIMESTEPS
from .backbones import RERESNET
from .backbones.steerable import make_plain
from .base import Model


@torch.no_grad()
def _convolutions_with_norms(model: Model) -> list[tuple[nn.Conv2d, str]]:
    """Return each convolution whose output goes straight into a batch norm, with that norm's name.

    The pairs are found by running the pyramid once on a small image.
    """
    last_conv: nn.Conv2d | None = None
    last_output: Tensor | None = None
    pairs: list[tuple[nn.Conv2d, str]] = []
    names = {module: name for name, module in model.named_modules()}

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last_conv, last_output
        if isinstance(module, nn.Conv2d):
            last_conv, last_output = module, output
        elif last_conv is not None and inputs[0] is last_output:
            pairs.append((last_conv, names[module]))

    hooks = [m.register_forward_hook(watch) for m in names if type(m) in (nn.Conv2d, nn.BatchNorm2d)]
    model.eval().pyramid(torch.zeros(1, 64, 64, 3, dtype=torch.uint8), torch.ones(1, 2))
    for hook in hooks:
        hook.remove()
    return pairs


def fold_norms(model: Model) -> None:
    """Fold batch norms into the convolutions before them, which become ordinary ones."""
    make_plain(model)
    for conv, name in _convolutions_with_norms(model):
        norm = model.get_submodule(name)
        statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)  # type: ignore[arg-type]
        model.set_submodule(name, nn.Identity())


@torch.no_grad()
def round_weights(model: Model) -> None:
    """Round every matrix and filter to FP16 values, in a form that folding leaves as it is.

    Each norm's scale moves into its convolution first, so that the checkpoint and the folded graph
    hold the same numbers. The norms stay, for fine-tuning.
    """
    if model.spec.backbone == RERESNET:
        raise DiffdetError("a ReResNet's filters are sums that FP16 cannot hold exactly; leave out --half-weights")
    for conv, name in _convolutions_with_norms(model):
        norm = model.get_submodule(name)
        assert isinstance(norm, nn.BatchNorm2d) and norm.running_var is not None and norm.running_mean is not None
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        conv.weight *= scale[:, None, None, None]
        if conv.bias is not None:
            conv.bias *= scale
        norm.running_mean *= scale
        norm.running_var *= scale**2
        norm.weight.copy_((norm.running_var + norm.eps).sqrt())
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.copy_(parameter.half())


class _Timestep(nn.Module):
    """Replaces the time embedding by the timestep itself, which is the index into each `_Table`."""

    def forward(self, time: Tensor) -> Tensor:
        return time.long()


class _Table(nn.Module):
    """A stage's modulation, precomputed for every timestep."""

    def __init__(self, rows: tuple[Tensor, Tensor]) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.stack(rows, 1), requires_grad=False)

    def forward(self, timestep: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.rows.index_select(0, timestep)
        return rows[:, 0], rows[:, 1]


@torch.no_grad()
def simplify(model: Model) -> Model:
    """Precompute, in place, all that does not depend on the image: fold the norms, and tabulate the time layers."""
    fold_norms(model)
    if model.time:
        embeddings = model.time(torch.arange(float(TIMESTEPS)))
        model.time = _Timestep()
        for stage in model.stages:
            stage.modulation = _Table(stage.get_submodule("modulation")(embeddings))
    return model.requires_grad_(False)


def prepare(model: Model, device: str, precision: str) -> Model:
    """Make `model` ready for inference, in place. Geometry stays in float32 at any `precision`."""
    simplify(model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            continue  # runs on FP16 inputs with FP32 statistics
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(torch.float16 if precision == "fp16" else torch.float32)
    return model
