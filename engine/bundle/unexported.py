"""A PyTorch model as a bundle in memory, so that it runs without an export. This module needs PyTorch."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ...geometry.diffusion import TIMESTEPS
from ...models.base import Model
from ...models.checkpoint import Checkpoint
from ...models.spec import DIFFUSIONDET, DIFFUSIONDET_MMDET, DIFFUSIONDET_O
from ..backends.torch import TorchBackend
from ..checks import probe
from .folder import Bundle
from .manifest import PROBE, WEIGHTS, Manifest, digest

_CLIPPING = {DIFFUSIONDET: "corners", DIFFUSIONDET_MMDET: "corners", DIFFUSIONDET_O: "fields"}
_IN_MEMORY = Path("CHECKPOINT")  # the placeholder that messages show for a model that has no file


def describe(model: Model) -> Manifest:
    """Return the model's manifest, which lists no files yet."""
    spec = model.spec
    return Manifest(
        family=spec.family,
        classes=spec.classes,
        resize=spec.resize,
        state_shape=model.state_shape,
        timesteps=TIMESTEPS if model.diffusion else 0,
        steps=spec.steps,
        boxes=spec.boxes,
        nms=spec.nms,
        joint_top=spec.family == DIFFUSIONDET_O,
        clip=_CLIPPING.get(spec.family, "none"),
        files={},
        ensemble=spec.ensemble,
        score=spec.score,
        cross_class_nms=spec.cross_class_nms,
        upright=spec.upright,
        learnt_boxes=spec.learnt_boxes,
    )


@torch.no_grad()
def record_probe(model: Model) -> bytes:
    """Return the content of the probe's file, for an FP32 model in eval mode."""
    return probe.record(TorchBackend(model), describe(model))


@dataclass(frozen=True)
class UnexportedBundle(Bundle):
    """A bundle without graphs, which only the torch back end runs. Its `path` is never read or written."""

    original: Model = field(repr=False, compare=False)

    @classmethod
    def of(cls, model: Model, path: Path = _IN_MEMORY) -> "UnexportedBundle":
        """Take a copy of `model`, which may be on any device and in training mode, and is left as it is."""
        model = copy.deepcopy(model).cpu().eval()
        files = {WEIGHTS: digest(Checkpoint(model).to_bytes())}
        return cls(path, replace(describe(model), files=files), model)

    @property
    def writable(self) -> bool:
        return False

    def derived(self, name: str) -> list[Path]:
        return []

    def model(self) -> Model:
        return copy.deepcopy(self.original)

    def read(self, name: str) -> bytes:
        """Record the probe, which only a GPU's check asks for. Any other file needs an export."""
        if name != PROBE:
            raise self.needs_export(self.path, f"reading {name}")
        return record_probe(self.original)
