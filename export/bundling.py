"""Exports a model, checks its graphs against PyTorch, and only then writes the bundle."""

from dataclasses import replace
from pathlib import Path

from ..engine.backends.onnxruntime import OnnxRuntimeBackend
from ..engine.bundle import GRAPHS, PROBE, WEIGHTS, Bundle
from ..engine.bundle.unexported import describe, record_probe
from ..engine.checks import probe
from ..engine.graphs.cpu import for_cpu
from ..errors import DiffdetError
from ..models.base import Model
from ..models.checkpoint import Checkpoint, read_model
from ..models.inference import round_weights, simplify


def export_model(model: Model, out: Path, half_weights: bool = False, with_graphs: bool = True) -> Bundle:
    """Write `model` as a bundle in the new or empty folder `out`. This rewrites `model`."""
    manifest = describe(model.eval())
    if half_weights:
        round_weights(model)
    files = {WEIGHTS: Checkpoint(model).to_bytes()}
    files[PROBE] = record_probe(model)  # before any rewrite, so those are checked too
    if with_graphs:
        from .graphs import export_graphs  # needs the ONNX tools, which a bundle for the torch back end does not

        graphs = export_graphs(simplify(model), half_weights)
        probe.check(OnnxRuntimeBackend.of(for_cpu(graphs)), files[PROBE], "fp32", "the exported model")
        files |= {GRAPHS[name]: graph for name, graph in graphs.items()}
    return Bundle.write(out, manifest, files)


def export_checkpoint(
    checkpoint: Path,
    out: Path,
    *,
    config: Path | None = None,
    size: int | None = None,
    classes: tuple[str, ...] | None = None,
    half_weights: bool = False,
) -> Bundle:
    Bundle.check_free(out)
    model = read_model(checkpoint, config)
    spec = model.spec
    if classes and len(classes) != len(spec.classes):
        raise DiffdetError(
            f"{len(classes)} class names were given, but the model has {len(spec.classes)} classes; correct them"
        )
    model.spec = replace(
        spec, classes=classes or spec.classes, resize=spec.resize.with_size(size or spec.resize.long_side)
    )
    return export_model(model, out, half_weights)
