"""Full-size models with seeded random weights, for benchmarks that need no checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from ..export.bundling import export_model
from ..models.base import Model
from ..models.families import build_model
from ..models.spec import PUBLISHED


@torch.no_grad()
def random_model(family: str, classes: int) -> Model:
    """Return a published model with seeded random weights.

    No layer is zero, and boxes shrink through the stages as a trained model's do, so that every level is pooled.
    """
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = build_model(replace(PUBLISHED[family], classes=tuple(f"class-{i}" for i in range(classes))))
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.reset_parameters()
            elif isinstance(module, nn.BatchNorm2d):
                module.weight.fill_(1.5)
        for stage in model.stages:
            regress, classify = (stage.get_submodule(name)[-1] for name in ("regress", "classify"))  # type: ignore[index]
            regress.weight *= 0.3
            regress.bias.zero_()[2:4] = -0.5
            classify.bias -= 1.5
    return model.eval()


def job_bundle(family: str, classes: int, folder: Path, graphs: bool) -> Path:
    """Return the path of a job's bundle in `folder`, which is exported on first use.

    Without `graphs`, the bundle runs only on the torch back end.
    """
    path = folder / f"{family}-{'graphs' if graphs else 'weights'}"
    if not path.exists():
        export_model(random_model(family, classes), path, with_graphs=graphs)
    return path
