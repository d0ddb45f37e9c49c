"""Train a detector on labelled datasets."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import cast

from ..errors import require
from . import options
from .options import number, positive

_RECIPE = ("epochs", "iterations", "batch", "learning_rate", "crop", "zoom", "boxes", "holdout", "seed")
_MODEL = ("preset", "classes", "init", "config", "teacher", "backbone", "prune", "size")
_RUN = ("device", "workers", "val_every", "save_minutes", "resume")


def _widths(text: str) -> tuple[int, ...]:
    return tuple(number(int, 8, 2048)(width) for width in text.split(","))


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("datasets", nargs="*", type=Path, metavar="DATASET", help=options.DATASET)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for weights and logs")
    options.add_dataset(parser)

    add = parser.add_argument_group("data").add_argument
    for name, meaning in {
        "--thermal": "a further dataset, of white-hot thermal images, to learn in black-hot and false colour too",
        "--untaught": "a further dataset, learnt from its labels alone because the teacher does not know it",
        "--val": "validate on all of this (default: up to 200 images of each dataset's val split)",
    }.items():
        add(name, type=Path, action="append", default=[], metavar="DATASET", help=meaning)
    add("--classes", type=options.several(str), metavar="A,B", help="the classes to learn (default: all)")
    add(
        "--holdout",
        type=number(float, 0, 0.5),
        metavar="SHARE",
        help="the share of images kept apart to choose the score threshold",
    )

    add = parser.add_argument_group("model").add_argument
    add(
        "--preset",
        metavar="NAME",
        help="small (the default), paper, diffusiondet-o, coco or lvis; other options replace its values",
    )
    add("--init", metavar="MODEL", help="start from a bundle, a checkpoint or 'builtin', keeping its architecture")
    add("--config", type=Path, metavar="FILE", help="the configuration of an upstream checkpoint given to --init")
    add("--teacher", metavar="MODEL", help="distil this ReDiffDet, which has the same classes")
    add(
        "--backbone",
        metavar="NAME",
        help="resnet50, resnet101, swin_b, lsknet_t, pkinet_t, reresnet50 or a timm model name",
    )
    add("--prune", type=_widths, metavar="N,N,N", help="narrow the ResNet of --init to these channels at each level")
    add("--size", type=number(int, 32, 4096), metavar="PIXELS", help="the limit of an image's long side")

    recipe = parser.add_argument_group("recipe (default: the preset's)")
    length = recipe.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=positive, metavar="N", help="passes over the images")
    length.add_argument("--iterations", type=positive, metavar="N", help="the total number of batches")
    add = recipe.add_argument
    add("--batch", type=number(int, 1, 4096), metavar="N", help="images or crops in a batch")
    add("--learning-rate", "--rate", type=number(float, 1e-9, 1), metavar="RATE", help="the peak learning rate")
    add("--crop", type=number(int, 64, 4096), metavar="PIXELS", help="train on augmented crops of this side")
    add("--zoom", type=number(float, 1, 8), metavar="FACTOR", help="the most that a crop is enlarged")
    add("--boxes", type=number(int, 1, 4096), metavar="N", help="noisy boxes for each image or crop")
    add("--seed", type=number(int, 0, 2**31 - 1), metavar="N", help="the seed of the batches and the noise")

    add = parser.add_argument_group("run").add_argument
    add("--device", choices=["cpu", "cuda"], help="where to train (default: cuda if there is a GPU)")
    add("--workers", type=number(int, 0, 256), metavar="N", help="data-loading processes (default: none on a CPU)")
    add("--val-every", type=number(int, 0), metavar="N", help="iterations between validations, or 0 for none")
    add(
        "--save-minutes",
        type=number(float, 0),
        default=5,
        metavar="MINUTES",
        help="the time between checkpoints (default: 5)",
    )
    add("--resume", action="store_true", help="continue the run in --out; more --iterations or --epochs lengthen it")
    options.add_scenes(parser)


def run(args: Namespace) -> None:
    require("training", "torch")
    from ..engine.settings import Options
    from ..training.datasets import Datasets
    from ..training.job import TrainingJob

    job = TrainingJob(
        Datasets(args.datasets, args.thermal, args.untaught, args.val, args.split, args.images),
        args.out,
        recipe=options.given(args, *_RECIPE),
        scenes=cast(Options, options.given(args, *options.SCENES)),
        **options.given(args, *_MODEL, *_RUN),
    )
    weights = job.run()
    if weights:
        print(f"wrote {weights}; next: diffdet export {weights} --out BUNDLE")
