"""Sweep steps, boxes and precision, and report accuracy against latency."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from ..engine import ENSEMBLES, PRECISIONS
from ..errors import DiffdetError
from . import options
from .options import number, one_of, several


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", type=Path, metavar="DATASET", help=options.DATASET)
    add("--out", type=Path, required=True, metavar="DIR", help="gets report.html, its plots, CSV and JSON")
    options.add_dataset(parser)
    options.add_model(parser, precision=False)
    add("--precision", type=several(one_of(PRECISIONS)), metavar="P,P", help="default: the back end's own")
    add("--steps", type=several(int), metavar="N,N", help="default: 1,2,4")
    add("--boxes", type=several(int), metavar="N,N", help="default: the bundle's, and a third and a sixth of it")
    add(
        "--ensemble",
        type=several(one_of(ENSEMBLES)),
        default=ENSEMBLES,
        metavar="R,R",
        help="default: all,last",
    )
    add("--seeds", type=number(int, 1, 100), default=3, help="how many seeds (default: 3)")
    add("--seed", type=int, default=0, help="the first of them (default: 0)")
    add("--rule", choices=["area", "11-point"], default="area", help="default: area")
    add("--metric", choices=["map", "ap50", "ap75"], default="map", help="by which settings are ranked (default: map)")
    add("--budget-ms", type=number(float, 0.001), metavar="MS", help="name the best setting within this median latency")
    add("--save-default", action="store_true", help="make the best setting the bundle's default")
    add("--seconds", type=number(float, 0, 600), default=0.5, help="spent on timing each setting (default: 0.5)")
    add("--json", type=Path, metavar="FILE", help="also copy report.json here")
    options.add_scenes(parser)


def run(args: Namespace) -> int:
    from ..benchmarks.report import files, page, sweep
    from ..data.ownership import Owner
    from ..engine.bundle import Bundle

    bundle = Bundle.open(args.model)
    manifest, samples = bundle.manifest, options.read_samples(args.dataset, args)
    if args.save_default and not bundle.writable:
        raise DiffdetError(f"{bundle.path} cannot be changed; copy that folder, and give the copy as --model")
    owner = Owner("report")
    owner.check(*(args.out / name for name in files.NAMES), *filter(None, [args.json]))
    grid = sweep.Grid(
        precisions=list(dict.fromkeys(args.precision or [None])),
        steps=sorted(set(args.steps or ([1, 2, 4] if manifest.timesteps else [1]))),
        boxes=sorted(set(args.boxes or [max(1, manifest.boxes // share) for share in (6, 3, 1)])),
        ensembles=sorted(set(args.ensemble)),
        seeds=range(args.seed, args.seed + args.seeds),
    )
    dataset = f"{args.dataset}{f' ({args.split})' if args.split else ''}"
    chosen = options.given(args, "rule", "metric", "seconds", *options.SCENES)
    result = sweep.run(args.model, args.backend, samples, grid, dataset=dataset, **chosen)
    files.write(result, owner, args.out, args.budget_ms)
    if args.json:
        owner.write_bytes(args.json, (args.out / files.RESULTS).read_bytes())

    print(f"The Pareto front on {result.about['backend']}, {result.about['device']}: AP50, AP75, mAP and latency")
    for point in result.front():
        print(f"{point.setting!s:<56}", *(f"{x:>13}" for x in page.figures(point)), f"{point.latency.median:9.1f} ms")
    if unknown := result.about["unknown"]:
        print("not scored, as the model lacks them: " + ", ".join(unknown))
    print(page.answer(result, args.budget_ms), f"See {args.out / files.PAGE}", sep="\n")
    if not (best := result.best(args.budget_ms)):
        return 1
    if args.save_default:
        precision, steps, boxes, ensemble = best.setting
        precisions = {**manifest.precisions, result.about["backend"]: precision}
        saved = replace(manifest, steps=steps, boxes=boxes, fixed_boxes=True, ensemble=ensemble, precisions=precisions)
        saved.write(bundle.path)
        print(f"That is now the default of {bundle.path}")
    return 0
