"""Plot accuracy against steps, boxes and latency, and compare detectors."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import cast

from ..engine import ENSEMBLES, PRECISIONS
from ..errors import DiffdetError
from . import options
from .options import number, one_of, several

_milliseconds = number(float, 0.001)


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", type=Path, metavar="DATASET", help=options.DATASET)
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for report.html, its plots, tables and data")
    add("--json", type=Path, metavar="FILE", help="also copy report.json to this file")
    options.add_dataset(parser)

    detectors = parser.add_argument_group("detectors")
    add = detectors.add_argument
    add(
        "--model",
        type=Path,
        action="append",
        metavar="BUNDLE",
        help="a model to measure; repeat the option to compare several (default: the built-in model)",
    )
    add(
        "--results",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "PATH", "MS"),
        help="another detector: its name, its result files for the dataset, and its latency in ms; may be repeated",
    )
    add("--class-map", action="append", default=[], metavar="OLD=NEW,...", help="rename the classes of --results")
    options.add_backend(detectors)

    add = parser.add_argument_group("settings to sweep").add_argument
    add(
        "--precision",
        type=several(one_of(PRECISIONS)),
        default=[],
        metavar="NAME,...",
        help=f"any of {', '.join(PRECISIONS)} (default: that of 'diffdet detect')",
    )
    add("--steps", type=several(int), default=[], metavar="N,...", help="numbers of denoising steps (default: 1,2,4)")
    add(
        "--boxes",
        type=several(int),
        default=[],
        metavar="N,...",
        help="numbers of noisy boxes (default: the model's, and a third and a sixth of that)",
    )
    add(
        "--ensemble",
        type=several(one_of(ENSEMBLES)),
        default=ENSEMBLES,
        metavar="RULE,...",
        help="whether NMS gets the boxes of all steps or of the last one (default: all,last)",
    )
    add("--seeds", type=number(int, 1, 100), default=3, metavar="N", help="how many seeds to average (default: 3)")
    add("--seed", type=int, default=0, metavar="N", help="the first seed (default: 0)")

    add = parser.add_argument_group("scoring, timing and choosing").add_argument
    add("--rule", choices=["area", "11-point"], default="area", help="how AP is computed (default: area)")
    add("--upright", action="store_true", help="score oriented models on upright boxes, to compare with upright ones")
    add("--metric", choices=["map", "ap50", "ap75"], default="map", help="what settings are ranked by (default: map)")
    add(
        "--seconds",
        type=number(float, 0, 600),
        default=10.0,
        help="the most time spent on timing each setting; it ends once the medians are stable (default: 10)",
    )
    add(
        "--budget-ms",
        type=_milliseconds,
        metavar="MS",
        help="choose only among settings whose p90 latency is within this",
    )
    add("--save-default", action="store_true", help="make the best setting the model's default; needs a single --model")
    options.add_scenes(parser)


def _latency(text: str) -> float:
    try:
        return _milliseconds(text)
    except (ValueError, ArgumentTypeError):
        raise DiffdetError(f"--results takes NAME PATH MS, and {text!r} is not a latency in ms, such as 12.5") from None


def run(args: Namespace) -> int:
    from ..benchmarks import defaults
    from ..benchmarks.report import files, summary, sweep
    from ..data.ownership import OwnedFiles
    from ..data.result_files import parse_class_map
    from ..engine.settings import Options

    if args.class_map and not args.results:
        raise DiffdetError("--class-map renames the classes of result files; add --results")
    request = sweep.Request(
        models=args.model or [None],
        results=[sweep.ResultFiles(name, Path(path), _latency(ms)) for name, path, ms in args.results],
        class_map=parse_class_map(args.class_map),
        precisions=args.precision,
        ensembles=args.ensemble,
        seeds=range(args.seed, args.seed + args.seeds),
        scenes=cast(Options, options.given(args, *options.SCENES)),
        command=args.command_line,
        **options.given(args, "backend", "steps", "boxes", "upright", "rule", "metric", "budget_ms", "seconds"),
    )
    if args.save_default:
        if len(request.models) > 1:
            raise DiffdetError("--save-default changes one bundle; run it with a single --model")
        defaults.check_writable(request.models[0])
    samples = options.read_samples(args.dataset, args)
    owner = OwnedFiles("report")
    owner.check(*(args.out / name for name in files.NAMES))
    if args.json:
        owner.check(args.json)

    result = sweep.run(samples, f"{args.dataset} ({args.split})" if args.split else str(args.dataset), request)
    files.write(result, owner, args.out)
    if args.json:
        owner.write_bytes(args.json, (args.out / files.RESULTS).read_bytes())
    print(*map(options.printable, summary.terminal_lines(result)), f"See {args.out / files.PAGE}", sep="\n")
    best = result.best()
    if best is None:
        return 1
    if args.save_default:
        defaults.save_setting(best)
        print(f"{best.setting} is now the default of {best.method.path}")
    return 0
