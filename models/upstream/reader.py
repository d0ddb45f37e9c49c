"""From an upstream checkpoint to a model."""

import logging
from dataclasses import replace
from pathlib import Path

from ...errors import DiffdetError
from ..base import Model
from ..families import build_model
from ..spec import DIFFUSIONDET, SPARSE_RCNN, ModelSpec
from . import container, detectron2, mmengine, tensors
from .settings import Settings, from_python, from_yaml, read_config

log = logging.getLogger(__name__)


def _field(content: object, *keys: str) -> object:
    for key in keys:
        content = content.get(key) if isinstance(content, dict) else None
    return content


def _assumptions(spec: ModelSpec) -> str:
    """The main settings that the tensors' shapes do not reveal."""
    assumed = [f"RGB images within {spec.resize.long_side} x {spec.resize.short_side}", "ImageNet's pixel statistics"]
    assumed.append(f"{spec.stage.heads} attention heads")
    if spec.learnt_boxes:
        assumed.append(f"the best {spec.boxes} detections, with no NMS or clipping")
    else:
        assumed.append(f"{spec.boxes} boxes, NMS at {spec.nms:g}")
    return ", ".join(assumed)


def read_upstream(path: Path, config: Path | None = None) -> Model:
    """Recognise and load a checkpoint. `config` is detectron2's YAML file, or replaces mmengine's stored one."""
    weights, content = container.load(path)
    try:
        spec = tensors.recognise(weights)
        settings: Settings | None = None
        if spec.family == DIFFUSIONDET:
            settings = from_yaml(config) if config else None
            names: object = detectron2.class_names(len(spec.classes), settings)
        else:
            text = read_config(config) if config else _field(content, "meta", "cfg")
            if isinstance(text, str) and (text or config):
                settings = from_python(text, str(config or "its configuration"))
            names = _field(content, "meta", "dataset_meta", "classes") or _field(content, "meta", "CLASSES")
        coco_is_assumed = spec.family == SPARSE_RCNN and not names and not settings
        if coco_is_assumed:
            names = detectron2.class_names(len(spec.classes), None)
        if settings:
            spec = (detectron2 if spec.family == DIFFUSIONDET else mmengine).apply(spec, settings)
        if named := isinstance(names, list | tuple) and len(names) == len(spec.classes):
            spec = replace(spec, classes=tuple(map(str, names)))  # type: ignore[call-overload]
        model = build_model(spec)
        tensors.load_into(model, spec, weights)
    except DiffdetError as error:
        raise DiffdetError(f"cannot use {path}: {error}") from error

    size = f"{spec.resize.long_side} x {spec.resize.short_side}"
    log.info(
        "%s: %s on %s, %d classes, %d boxes, size %s",
        path.name,
        spec.family,
        spec.backbone,
        len(spec.classes),
        spec.boxes,
        size,
    )
    if not settings:
        log.warning(
            "it holds no settings that can be read, so the published ones are assumed (%s); "
            "pass --config if it was trained with others",
            _assumptions(spec),
        )
    if named and coco_is_assumed:
        log.warning(
            "it does not name its %d classes, so COCO's are assumed; pass --classes for others", len(spec.classes)
        )
    if not named:
        log.warning("it does not name its classes, so they are numbered; pass --classes to name them")
    return model.eval()
