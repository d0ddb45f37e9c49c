"""Train a detector on labelled datasets."""

import logging
import os
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from ..errors import DiffdetError, require
from . import options
from .options import number, positive


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("datasets", nargs="+", type=Path, metavar="DATASET", help=options.DATASET)
    options.add_dataset(parser)
    add("--out", type=Path, required=True, metavar="DIR", help="where checkpoints and the finished model go")
    add(
        "--preset",
        help="small (the default), paper, diffusiondet-o, coco or lvis; the options below replace its values",
    )
    add("--classes", help="comma-separated classes to learn (default: all); other objects are background")
    add("--init", metavar="MODEL", help="start from a bundle, a checkpoint or 'builtin', keeping its architecture")
    add("--config", type=Path, metavar="FILE", help="the configuration of an upstream checkpoint given to --init")
    add("--backbone", help="resnet50, resnet101, swin_b, lsknet_t, pkinet_t, reresnet50 or a timm model name")
    add("--size", type=number(int, 32, 4096), help="the limit of an image's long side")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=positive)
    length.add_argument("--iterations", type=positive)
    add("--batch", type=number(int, 1, 4096))
    add("--rate", type=number(float, 1e-9, 1), help="peak learning rate")
    add("--crop", type=number(int, 64, 4096), help="train on augmented crops of this side")
    add("--seed", type=number(int, 0, 2**31 - 1))
    add("--device", choices=["cpu", "cuda"], help="default: cuda if present")
    add("--workers", type=number(int, 0, 256), help="data-loading processes (default: none on a CPU)")
    add("--save-minutes", type=number(float, 0), default=5, help="time between checkpoints (default: 5)")
    add("--resume", action="store_true", help="go on from the checkpoint in --out; repeat the other options")
    options.add_scenes(parser)


def run(args: Namespace) -> None:
    require("training", "torch")
    import torch

    from ..data.files import scratch_near
    from ..data.labels import choose_classes
    from ..data.levels import Reading
    from ..engine.bundle import BUILTIN
    from ..geometry.tiles import check_tiles
    from ..models.checkpoint import read_model
    from ..training import distributed
    from ..training.loop import started_with, train
    from ..training.presets import PRESETS, USUAL, with_backbone
    from ..training.tiles import cut_scenes

    if args.preset not in (None, *PRESETS):
        raise DiffdetError(f"there is no preset {args.preset!r}; choose from {', '.join(PRESETS)}")
    if args.init and args.backbone:
        raise DiffdetError("--init brings its own backbone; leave out --backbone")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise DiffdetError("PyTorch finds no GPU; use --device cpu")
    kind = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    samples = [sample for dataset in args.datasets for sample in options.read_samples(dataset, args, "train")]
    classes = choose_classes(samples, args.classes.split(",") if args.classes else None)

    init = read_model(BUILTIN if args.init == "builtin" else Path(args.init), args.config) if args.init else None
    spec, recipe = PRESETS[args.preset or (USUAL.get(init.spec.family, "small") if init else "small")]
    spec = init.spec if init else with_backbone(spec, args.backbone or spec.backbone)
    if args.resume:
        stored = started_with(args.out)
        if (stored[0].family, stored[0].backbone) == (spec.family, spec.backbone):  # otherwise it is refused below
            spec, recipe = stored
    spec = replace(spec, classes=classes, resize=spec.resize.with_size(args.size or spec.resize.long_side))
    recipe = replace(recipe, iterations=None) if args.epochs else recipe
    recipe = replace(recipe, **options.given(args, "epochs", "iterations", "batch", "rate", "crop", "seed"))
    torch.backends.cudnn.benchmark = bool(recipe.crop)  # every batch has one shape
    workers = args.workers if args.workers is not None else min(8, os.cpu_count() or 1) * (kind == "cuda")
    reading = Reading(args.bands and tuple(args.bands), args.levels and tuple(args.levels))
    check_tiles(args.tile, args.overlap, spec.resize)
    # Beside the run, as a system's temporary folder may be too small for a dataset.
    with distributed.joined(kind) as device, scratch_near(args.out) as tiles:
        first = distributed.place()[0] == 0
        if not first:
            logging.getLogger("diffdet").setLevel(logging.WARNING)
        samples = list(cut_scenes(samples, spec, tiles, args.tile, args.overlap, reading))
        pace = {"workers": workers, "save_seconds": 60 * args.save_minutes}
        weights = train(samples, spec, recipe, args.out, device=device, init=init, resume=args.resume, **pace)
    if first:
        print(f"wrote {weights}; next: diffdet export {weights} --out BUNDLE")
