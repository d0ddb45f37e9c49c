"""From the options of `diffdet train` to a finished run."""

import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..benchmarks import accuracy
from ..data.files import scratch_near
from ..data.labels import Sample, choose_classes
from ..data.levels import ReadOptions
from ..engine.bundle import BUILTIN
from ..engine.settings import Options
from ..errors import DiffdetError
from ..geometry.tiles import check_tiles
from ..models.base import Model
from ..models.checkpoint import CHECKPOINT_FILE, Checkpoint, read_model
from ..models.spec import ModelSpec
from . import distributed, holdout
from .datasets import Datasets, ValImages
from .evaluation import Evaluation
from .loop import train
from .nesting import classes_coincide
from .presets import FINE_TUNING_PRESETS, PRESETS, Recipe, check_trainable, for_fine_tuning, with_backbone
from .pruning import pruned_spec
from .resumption import stored_recipe
from .tiles import cut_scenes

_GPU_WORKERS = 8


def _read_named_model(name: str | None, config: Path | None = None) -> Model | None:
    if name is None:
        return None
    return read_model(BUILTIN if name == "builtin" else Path(name), config)


@dataclass(frozen=True)
class TrainingJob:
    """A run as its user describes it. The fields are those of `diffdet train --help`; None leaves the default."""

    datasets: Datasets
    out: Path
    preset: str | None = None
    recipe: dict[str, Any] = field(default_factory=dict)  # fields of `Recipe` that replace the preset's
    classes: list[str] | None = None
    init: str | None = None
    config: Path | None = None
    teacher: str | None = None
    backbone: str | None = None
    prune: tuple[int, ...] | None = None
    size: int | None = None
    scenes: Options = field(default_factory=lambda: Options())  # tiles, bands, levels and encoding
    device: str | None = None
    workers: int | None = None
    val_every: int | None = None  # 0 is never
    save_minutes: float = 5
    resume: bool = False

    def __post_init__(self) -> None:
        if self.preset not in (None, *PRESETS):
            raise DiffdetError(f"there is no preset {self.preset!r}; choose from {', '.join(PRESETS)}")
        if self.prune and not self.init:
            raise DiffdetError("--prune narrows a trained model; name one with --init")
        if self.init and self.backbone:
            raise DiffdetError("--init brings its own backbone; leave out --backbone")
        if self.datasets.untaught and not self.teacher:
            raise DiffdetError("--untaught keeps a dataset from a teacher; name one with --teacher")
        if self.device == "cuda" and not torch.cuda.is_available():
            raise DiffdetError("PyTorch finds no GPU; use --device cpu")

    def _plan(self, samples: list[Sample], init: Model | None, resumed: Checkpoint | None) -> tuple[ModelSpec, Recipe]:
        """The network and the recipe: the preset's or a resumed run's, changed by the options."""
        classes = choose_classes(samples, self.classes)
        if init:
            check_trainable(init.spec)
            spec, recipe = PRESETS[self.preset or FINE_TUNING_PRESETS[init.spec.family]]
            spec = for_fine_tuning(init.spec, spec, recipe)
        else:
            spec, recipe = PRESETS[self.preset or "small"]
            spec = with_backbone(spec, self.backbone or spec.backbone)
        if spec.cross_class_nms is not None and classes_coincide(samples, classes, spec.cross_class_nms):
            spec = replace(spec, cross_class_nms=None)
        # With another family or backbone the plan stays as it is, and `train` refuses it.
        if resumed and (resumed.model.spec.family, resumed.model.spec.backbone) == (spec.family, spec.backbone):
            spec, recipe = resumed.model.spec, stored_recipe(resumed, self.out / CHECKPOINT_FILE)
        if self.prune:
            spec = pruned_spec(spec, self.prune)
        spec = replace(spec, classes=classes, resize=spec.resize.with_size(self.size or spec.resize.long_side))
        if "epochs" in self.recipe:
            recipe = replace(recipe, iterations=None)
        return spec, replace(recipe, **self.recipe)

    def run(self) -> Path | None:
        """Train, and return the path of the last weights. Under torchrun, all processes but the first return None."""
        samples = self.datasets.read_train()
        init, teacher = _read_named_model(self.init, self.config), _read_named_model(self.teacher)
        resumed = Checkpoint.read(self.out / CHECKPOINT_FILE) if self.resume else None
        spec, recipe = self._plan(samples, init, resumed)
        tile, overlap = self.scenes.get("tile"), self.scenes.get("overlap")
        check_tiles(tile, overlap, spec.resize)
        read_options = ReadOptions(self.scenes.get("bands"), self.scenes.get("levels"), self.scenes.get("encoding"))

        kind = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        torch.backends.cudnn.benchmark = bool(recipe.crop)  # with crops, every batch has one shape
        usual_workers = min(_GPU_WORKERS, os.cpu_count() or 1) if kind == "cuda" else 0
        # The scratch folder is with the run, as the system's temporary one may be too small for a dataset's tiles.
        with distributed.process_group(kind) as device, scratch_near(self.out) as scratch:
            is_first = distributed.rank() == 0
            if not is_first:
                logging.getLogger("diffdet").setLevel(logging.WARNING)
            val, left_out = ValImages([], []) if self.val_every == 0 else self.datasets.read_val(samples, spec.classes)
            if spec.upright:
                samples, val = [sample.as_upright() for sample in samples], accuracy.upright(val)
            samples, kept_apart = holdout.split(samples, recipe.holdout)
            weights = train(
                list(cut_scenes(samples, spec, scratch / "tiles", tile, overlap, read_options)),
                spec,
                recipe,
                self.out,
                device=device,
                init=init,
                teacher=teacher,
                resumed=resumed,
                evaluation=Evaluation(val, kept_apart, self.scenes, left_out),
                val_every=self.val_every,
                workers=usual_workers if self.workers is None else self.workers,
                save_seconds=60 * self.save_minutes,
            )
        return weights if is_first else None
