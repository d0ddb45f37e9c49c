"""Exports a model, checks its graphs against PyTorch, and only then writes the bundle."""

import copy
from dataclasses import replace
from pathlib import Path

import torch

from ..engine import probe
from ..engine.bundle import GRAPHS, PROBE, WEIGHTS, Bundle, Manifest, Resize
from ..engine.onnxruntime_backend import OnnxRuntimeBackend
from ..engine.torch_backend import TorchBackend
from ..models.checkpoint import Checkpoint
from ..models.inference import fold_norms, round_weights
from ..models.rediffdet import ReDiffDet
from .graphs import export_graphs


def describe(model: ReDiffDet) -> Manifest:
    spec = model.spec
    resize = Resize(spec.size, spec.size, spec.enlarge)
    return Manifest(spec.family, spec.classes, resize, model.state_shape, 1000, 1, spec.boxes, spec.nms, {})


def export_model(model: ReDiffDet, out: Path, half_weights: bool = False) -> Bundle:
    """Write `model` as a bundle in the new or empty folder `out`."""
    Bundle.check_free(out)
    model, manifest = copy.deepcopy(model).eval(), describe(model)
    if half_weights:
        round_weights(model)
    files = {WEIGHTS: Checkpoint(model).to_bytes()}
    with torch.no_grad():
        files[PROBE] = probe.record(TorchBackend(model), manifest)  # before any rewrite, so those are checked too
    fold_norms(model)
    graphs = export_graphs(model.requires_grad_(False), half_weights)
    probe.check(OnnxRuntimeBackend(*graphs), files[PROBE], "fp32", "the exported model")
    return Bundle.write(out, manifest, {**files, **dict(zip(GRAPHS.values(), graphs, strict=True))})


def export_checkpoint(checkpoint: Path, out: Path, size: int | None = None, half_weights: bool = False) -> Bundle:
    model = Checkpoint.read(checkpoint).model
    if size:
        model.spec = replace(model.spec, size=size)
    return export_model(model, out, half_weights)
