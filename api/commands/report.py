"""Report accuracy against steps, boxes and latency, for one detector or several."""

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
    add("--out", type=Path, required=True, metavar="DIR", help="gets report.html, with its plots, tables and data")
    add("--json", type=Path, metavar="FILE", help="also copy report.json here")
    options.add_dataset(parser)

    detectors = parser.add_argument_group("detectors")
    add = detectors.add_argument
    add(
        "--model",
        type=Path,
        action="append",
        metavar="BUNDLE",
        help="repeat it to compare (default: the built-in model)",
    )
    add(
        "--results",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "PATH", "MS"),
        help="another detector: its name, its result files for the dataset, and its latency in ms; may be repeated",
    )
    add("--class-map", action="append", default=[], metavar="OLD=NEW,...", help="renames classes in the result files")
    options.add_backend(parser)

    add = parser.add_argument_group("settings to sweep").add_argument
    add("--precision", type=several(one_of(PRECISIONS)), default=[], metavar="P,P", help="default: the back end's own")
    add("--steps", type=several(int), default=[], metavar="N,N", help="default: 1,2,4, for a model that has steps")
    add(
        "--boxes",
        type=several(int),
        default=[],
        metavar="N,N",
        help="default: the bundle's, and a third and a sixth of that unless its boxes are learnt",
    )
    add("--ensemble", type=several(one_of(ENSEMBLES)), default=ENSEMBLES, metavar="R,R", help="default: all,last")
    add("--seeds", type=number(int, 1, 100), default=3, help="how many seeds (default: 3)")
    add("--seed", type=int, default=0, help="the first of them (default: 0)")

    add = parser.add_argument_group("scoring, timing and choosing").add_argument
    add("--rule", choices=["area", "11-point"], default="area", help="how AP is computed (default: area)")
    add("--upright", action="store_true", help="score oriented models on upright boxes, to compare with upright ones")
    add("--metric", choices=["map", "ap50", "ap75"], default="map", help="by which settings are ranked (default: map)")
    add(
        "--seconds",
        type=number(float, 0, 600),
        default=10.0,
        help="the most time spent on timing each setting; it ends once the medians are stable (default: 10)",
    )
    add("--budget-ms", type=_milliseconds, metavar="MS", help="choose among settings whose p90 latency is within this")
    add(
        "--save-default", action="store_true", help="make the best setting the bundle's default; needs a single --model"
    )
    options.add_scenes(parser)


def _latency(text: str) -> float:
    try:
        return float(_milliseconds(text))
    except (ValueError, ArgumentTypeError):
        raise DiffdetError(f"--results takes NAME PATH MS, and {text!r} is not a latency in ms, such as 12.5") from None


def run(args: Namespace) -> int:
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
        sweep.check_can_save(request.models)
    samples = options.read_samples(args.dataset, args)
    owner = OwnedFiles("report")
    owner.check(*(args.out / name for name in files.NAMES), *filter(None, [args.json]))

    result = sweep.run(samples, f"{args.dataset} ({args.split})" if args.split else str(args.dataset), request)
    files.write(result, owner, args.out)
    if args.json:
        owner.write_bytes(args.json, (args.out / files.RESULTS).read_bytes())
    print(*map(options.printable, summary.terminal_lines(result)), f"See {args.out / files.PAGE}", sep="\n")
    best = result.best()
    if best is None:
        return 1
    if args.save_default:
        sweep.save_default(best)
        print(f"{best.setting} is now the default of {best.method.path}")
    return 0
