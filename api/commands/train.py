"""Train a detector on labelled datasets."""

from __future__ import annotations

import copy
import logging
import os
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import DiffdetError, require
from . import options
from .options import number, positive

if TYPE_CHECKING:
    from ..data.labels import Sample
    from ..models.base import Model
    from ..models.spec import ModelSpec
    from ..training.presets import Recipe

log = logging.getLogger(__name__)
_RECIPE_OPTIONS = ("epochs", "iterations", "batch", "rate", "crop", "zoom", "boxes", "holdout", "seed")


def _widths(text: str) -> tuple[int, ...]:
    return tuple(number(int, 8, 2048)(width) for width in text.split(","))


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("datasets", nargs="*", type=Path, metavar="DATASET", help=options.DATASET)
    options.add_dataset(parser)
    add("--out", type=Path, required=True, metavar="DIR", help="where checkpoints and the finished model go")
    add(
        "--preset",
        help="small (the default), paper, diffusiondet-o, coco or lvis; the options below replace its values",
    )
    add(
        "--thermal",
        type=Path,
        action="append",
        default=[],
        metavar="DATASET",
        help="a further dataset, of white-hot thermal images, to learn in black-hot and false colour too",
    )
    add("--classes", help="comma-separated classes to learn (default: all); other objects are background")
    add("--init", metavar="MODEL", help="start from a bundle, a checkpoint or 'builtin', keeping its architecture")
    add("--config", type=Path, metavar="FILE", help="the configuration of an upstream checkpoint given to --init")
    add("--backbone", help="resnet50, resnet101, swin_b, lsknet_t, pkinet_t, reresnet50 or a timm model name")
    add("--prune", type=_widths, metavar="N,N,N", help="narrow the ResNet of --init to these channels at each level")
    add("--size", type=number(int, 32, 4096), help="the limit of an image's long side")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=positive)
    length.add_argument("--iterations", type=positive)
    add("--batch", type=number(int, 1, 4096))
    add("--rate", type=number(float, 1e-9, 1), help="peak learning rate")
    add("--crop", type=number(int, 64, 4096), help="train on augmented crops of this side")
    add("--zoom", type=number(float, 1, 8), help="the most that a crop is enlarged")
    add("--boxes", type=number(int, 1, 4096), help="boxes for each training image or crop")
    add("--holdout", type=number(float, 0, 0.5), help="the share of images kept apart to choose the score threshold")
    add("--seed", type=number(int, 0, 2**31 - 1))
    add("--device", choices=["cpu", "cuda"], help="default: cuda if present")
    add("--workers", type=number(int, 0, 256), help="data-loading processes (default: none on a CPU)")
    add("--save-minutes", type=number(float, 0), default=5, help="time between checkpoints (default: 5)")
    add("--resume", action="store_true", help="go on from the checkpoint in --out; repeat the other options")
    options.add_scenes(parser)


def _check(args: Namespace) -> None:
    import torch

    from ..training.presets import PRESETS

    if args.preset not in (None, *PRESETS):
        raise DiffdetError(f"there is no preset {args.preset!r}; choose from {', '.join(PRESETS)}")
    if not args.datasets and not args.thermal:
        raise DiffdetError("there is nothing to train on; name a dataset")
    if args.prune and not args.init:
        raise DiffdetError("--prune narrows a trained model; name one with --init")
    if args.init and args.backbone:
        raise DiffdetError("--init brings its own backbone; leave out --backbone")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise DiffdetError("PyTorch finds no GPU; use --device cpu")


def _plan(args: Namespace, samples: list[Sample], init: Model | None) -> tuple[ModelSpec, Recipe]:
    """The network and the recipe: the preset's, or a resumed run's own, and then the options."""
    from ..data.labels import choose_classes
    from ..training.loop import started_with
    from ..training.nesting import classes_coincide
    from ..training.presets import PRESETS, USUAL, for_fine_tuning, with_backbone
    from ..training.pruning import pruned_spec

    classes = choose_classes(samples, args.classes.split(",") if args.classes else None)
    spec, recipe = PRESETS[args.preset or (USUAL.get(init.spec.family, "small") if init else "small")]
    spec = for_fine_tuning(init.spec, spec, recipe) if init else with_backbone(spec, args.backbone or spec.backbone)
    if spec.cross_class_nms is not None and classes_coincide(samples, classes, spec.cross_class_nms):
        spec = replace(spec, cross_class_nms=None)
    if args.resume:
        stored = started_with(args.out)
        if (stored[0].family, stored[0].backbone) == (spec.family, spec.backbone):  # otherwise `train` refuses it
            spec, recipe = stored
    if args.prune:
        spec = pruned_spec(spec, args.prune)
    spec = replace(spec, classes=classes, resize=spec.resize.with_size(args.size or spec.resize.long_side))
    recipe = replace(recipe, iterations=None) if args.epochs else recipe
    return spec, replace(recipe, **options.given(args, *_RECIPE_OPTIONS))


def _best_score(model: Model, apart: list[Sample], bundle: Path, scenes: dict[str, Any]) -> float:
    """The score threshold with the best F1 on the images kept apart, when the model runs as it will for its users."""
    from ..benchmarks import accuracy
    from ..engine.detector import Detector
    from ..export.bundling import export_model

    export_model(copy.deepcopy(model).cpu(), bundle, with_graphs=False)
    with Detector(bundle, "torch", "fp32") as detector:
        results = list(accuracy.detect_all(detector, [sample.image for sample in apart], **scenes))
    best = accuracy.judge_all(apart, results).best_score()
    if best is None:
        log.info("nothing was found in the %d images kept apart, so the score stays %g", len(apart), model.spec.score)
        return model.spec.score
    log.info("the default score is %g, which has the best F1 on the %d images kept apart", best, len(apart))
    return best


def run(args: Namespace) -> None:
    require("training", "torch")
    import torch

    from ..data.files import scratch_near
    from ..data.levels import Reading
    from ..engine.bundle import BUILTIN
    from ..geometry.tiles import check_tiles
    from ..models.checkpoint import read_model
    from ..training import distributed, holdout
    from ..training.appearance import ThermalSample
    from ..training.loop import train
    from ..training.tiles import cut_scenes

    _check(args)
    samples = [sample for dataset in args.datasets for sample in options.read_samples(dataset, args, "train")]
    for dataset in args.thermal:
        samples += [ThermalSample(**vars(sample)) for sample in options.read_samples(dataset, args, "train")]
    init = read_model(BUILTIN if args.init == "builtin" else Path(args.init), args.config) if args.init else None
    spec, recipe = _plan(args, samples, init)
    if spec.upright:
        samples = [sample.as_upright() for sample in samples]
    samples, apart = holdout.split(samples, recipe.holdout)

    kind = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = bool(recipe.crop)  # every batch has one shape
    workers = args.workers if args.workers is not None else min(8, os.cpu_count() or 1) * (kind == "cuda")
    reading = Reading(args.bands and tuple(args.bands), args.levels and tuple(args.levels), args.encoding)
    check_tiles(args.tile, args.overlap, spec.resize)
    # With the run, as a system's temporary folder may be too small for a dataset.
    with distributed.joined(kind) as device, scratch_near(args.out) as scratch:
        first = distributed.place()[0] == 0
        if not first:
            logging.getLogger("diffdet").setLevel(logging.WARNING)
        scenes = options.given(args, *options.SCENES)
        weights = train(
            list(cut_scenes(samples, spec, scratch / "tiles", args.tile, args.overlap, reading)),
            spec,
            recipe,
            args.out,
            device=device,
            init=init,
            resume=args.resume,
            workers=workers,
            save_seconds=60 * args.save_minutes,
            choose_score=partial(_best_score, apart=apart, bundle=scratch / "bundle", scenes=scenes) if apart else None,
        )
    if not apart:
        log.info("no images were kept apart (see --holdout), so the default score is %g", spec.score)
    if first:
        print(f"wrote {weights}; next: diffdet export {weights} --out BUNDLE")
