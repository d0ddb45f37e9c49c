"""Exports a model, checks its graphs against PyTorch, and only then writes the bundle."""

from dataclasses import replace
from pathlib import Path

from ..engine.backends.onnxruntime import OnnxRuntimeBackend
from ..engine.bundle import GRAPHS, PROBE, WEIGHTS, Bundle
from ..engine.bundle.unexported import describe, record_probe
from ..engine.checks import probe
from ..engine.graphs.cpu import for_cpu
from ..errors import DiffdetError, plural
from ..models.base import Model
from ..models.checkpoint import Checkpoint, read_model
from ..models.inference import round_weights, simplify


def export_model(model: Model, out: Path, half_weights: bool = False, with_graphs: bool = True) -> Bundle:
    """Write `model` as a bundle in the new or empty folder `out`, and return the bundle. This modifies `model`.

    `half_weights` rounds the weights to FP16. Without graphs, the bundle runs only on the torch back end.
    """
    manifest = describe(model.eval())
    if half_weights:
        round_weights(model)
    files = {WEIGHTS: Checkpoint(model).to_bytes()}
    files[PROBE] = record_probe(model)  # Recorded before `simplify`, so that the check covers its rewrites too.
    if with_graphs:
        from .graphs import export_graphs  # Imported here, since only this branch needs the ONNX tools.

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
    """Read a checkpoint, export it as a bundle, and return the bundle.

    Args:
        checkpoint: a .pth or .safetensors file, or a training run's folder.
        out: a new or empty folder.
        config: the detectron2 or mmengine configuration that the checkpoint was trained with.
        size: a new limit for an image's long side, in pixels.
        classes: class names to use in place of the checkpoint's.
        half_weights: whether to round the weights to FP16, which halves the bundle.

    Raises:
        DiffdetError: `out` is in use, the checkpoint cannot be read, or the graphs disagree with PyTorch.
    """
    Bundle.check_free(out)
    model = read_model(checkpoint, config)
    spec = model.spec
    if classes and len(classes) != len(spec.classes):
        model_has, given = plural(len(spec.classes), "class", "classes"), plural(len(classes), "class name")
        raise DiffdetError(f"got {given}, but the model has {model_has}; give one name for each class")
    model.spec = replace(
        spec, classes=classes or spec.classes, resize=spec.resize.with_size(size or spec.resize.long_side)
    )
    return export_model(model, out, half_weights)
