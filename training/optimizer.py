"""AdamW, optionally with Muon's orthogonal updates for the hidden weight matrices.

`torch.optim.Muon` cannot serve. It refuses convolutions' filters, and always orthogonalises in BF16, which takes twenty
times as long as FP32 on a CPU without BF16 instructions.
"""

import torch
from torch import Tensor, nn

from .losses import has_bf16
from .presets import Recipe

_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.775, 2.0315)  # five rounds take singular values from 0.002 up to about 1
_ADAM_RMS = 0.2  # the usual size of AdamW's update, so that one rate serves both
_HIDDEN = 16  # a matrix with a shorter side is an output layer


def orthogonalise(matrix: Tensor) -> Tensor:
    """Keep the singular vectors and bring the values near 1, by Newton-Schulz rounds. BF16 is precise enough."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    result = (matrix / (matrix.norm() + 1e-12)).to(torch.bfloat16 if has_bf16(matrix.device) else matrix.dtype)
    for _ in range(5):
        gram = result @ result.T
        factor = torch.addmm(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2])
        result = torch.addmm(result, factor, result, beta=_QUINTIC[0])
    return result.to(matrix.dtype)


class Optimizer(torch.optim.AdamW):
    """AdamW without weight decay on biases and norms. With `recipe.muon`, hidden matrices take Muon's step instead."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        trained = [p for p in model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        super().__init__(groups, recipe.learning_rate, fused=True)
        self._orthogonal = [p for p in trained if recipe.muon and p.ndim > 1 and min(len(p), p[0].numel()) >= _HIDDEN]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        learning_rate, decay = self.param_groups[0]["lr"], self.param_groups[0]["weight_decay"]
        for weight in self._orthogonal:
            if weight.grad is None:
                continue
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = orthogonalise(weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM).flatten(1))
            weight.mul_(1 - learning_rate * decay).sub_(
                update.reshape(weight.shape), alpha=learning_rate * _ADAM_RMS * max(update.shape) ** 0.5
            )
            weight.grad = None  # AdamW passes over it
        super().step()

    def moments(self) -> dict[str, Tensor]:
        """The state as flat tensors, for a checkpoint."""
        return {f"{i}.{name}": t for i, state in self.state_dict()["state"].items() for name, t in state.items()}

    def restore(self, moments: dict[str, Tensor]) -> None:
        parameters = [p for group in self.param_groups for p in group["params"]]
        for key, saved in moments.items():
            index, name = key.split(".")
            parameter = parameters[int(index)]
            # The fused optimiser needs each moment laid out in memory as its parameter is.
            blank = torch.empty_like(parameter) if saved.ndim else parameter.new_empty(())
            self.state[parameter][name] = blank.copy_(saved)
