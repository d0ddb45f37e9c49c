"""Builds a model from an upstream checkpoint and its configuration."""

import logging
from dataclasses import replace
from pathlib import Path

from ...errors import DiffdetError, plural
from ..base import Model
from ..families import build_model
from ..spec import DIFFUSIONDET, SPARSE_RCNN, ModelSpec
from . import container, detectron2, mmengine, tensors
from .settings import Settings, from_python, from_yaml, read_config

log = logging.getLogger(__name__)


def _field(content: object, *keys: str) -> object:
    """Return a value from nested dictionaries, or None if any key is missing."""
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content


def _assumptions(spec: ModelSpec) -> str:
    """Describe the main settings that the tensors' shapes do not reveal."""
    assumed = [f"RGB images within {spec.resize.long_side} x {spec.resize.short_side}", "ImageNet's pixel statistics"]
    assumed.append(f"{spec.stage.heads} attention heads")
    if spec.learnt_boxes:
        assumed.append(f"the best {spec.boxes} detections, with no NMS or clipping")
    else:
        assumed.append(f"{spec.boxes} boxes, NMS at {spec.nms:g}")
    return ", ".join(assumed)


def _read_settings(spec: ModelSpec, content: object, config: Path | None) -> Settings | None:
    """Return the settings in `config`, or else those that mmengine stored in the checkpoint, if there are any."""
    if spec.family == DIFFUSIONDET:
        return from_yaml(config) if config else None
    if config:
        return from_python(read_config(config), str(config))
    text = _field(content, "meta", "cfg")
    return from_python(text, "its configuration") if isinstance(text, str) and text else None


def _class_names(spec: ModelSpec, content: object, settings: Settings | None) -> tuple[tuple[str, ...] | None, bool]:
    """Return the model's class names, or None if they are unknown, and whether to warn that COCO's are assumed."""
    count = len(spec.classes)
    if spec.family == DIFFUSIONDET:
        return detectron2.class_names(count, settings), False
    names = _field(content, "meta", "dataset_meta", "classes") or _field(content, "meta", "CLASSES")
    if spec.family == SPARSE_RCNN and not names and not settings:
        return detectron2.class_names(count, None), True
    if isinstance(names, list | tuple) and len(names) == count:
        return tuple(map(str, names)), False
    return None, False


def read_upstream(path: Path, config: Path | None = None) -> Model:
    """Recognise and load a checkpoint. `config` is detectron2's YAML file, or replaces mmengine's stored one."""
    weights, content = container.load(path)
    try:
        spec = tensors.recognise(weights)
        settings = _read_settings(spec, content, config)
        names, coco_is_assumed = _class_names(spec, content, settings)
        if settings:
            framework = detectron2 if spec.family == DIFFUSIONDET else mmengine
            spec = framework.apply(spec, settings)
        if names:
            spec = replace(spec, classes=names)
        model = build_model(spec)
        tensors.load_into(model, spec, weights)
    except DiffdetError as error:
        raise DiffdetError(f"cannot use {path}: {error}") from error

    classes, boxes = plural(len(spec.classes), "class", "classes"), plural(spec.boxes, "box", "boxes")
    size = f"{spec.resize.long_side} x {spec.resize.short_side}"
    log.info("%s: %s on %s, %s, %s, size %s", path.name, spec.family, spec.backbone, classes, boxes, size)
    if not settings:
        log.warning(
            "%s holds no settings that can be read, so the published ones are assumed (%s); "
            "pass --config if it was trained with others",
            path.name,
            _assumptions(spec),
        )
    if not names:
        log.warning("%s does not name its classes, so they are numbered; pass --classes to name them", path.name)
    elif coco_is_assumed:
        log.warning("%s does not name its %s, so COCO's are assumed; pass --classes for others", path.name, classes)
    return model.eval()
