"""Compare every back end and precision that runs here with FP32."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine import BACKENDS, PRECISIONS
from ..errors import DiffdetError
from . import options
from .options import one_of, several

if TYPE_CHECKING:
    from ..diagnostics.verify import Outcome
    from ..engine.sources import Source

_SIMULATED_SCENES = 6
_FAILED, _UNDECIDED = 1, 3  # exit statuses; 2 is any command's for bad input


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_bundle(parser)
    add("--dataset", type=Path, help="labelled images, which add AP; with only --images, unlabelled ones")
    options.add_dataset(parser)
    add("--backend", type=several(one_of(BACKENDS)), metavar="B,B", help="default: all that run here")
    add("--precision", type=several(one_of(PRECISIONS)), metavar="P,P", help="default: all; int8 if calibrated")
    options.add_sampling(parser)
    add("--strict", action="store_true", help="exit with 3 if there are too few labelled objects to judge AP")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    options.add_scenes(parser)


def _row(outcome: "Outcome", remark: str) -> str:
    figures = (
        (outcome.worst("backbone"), ".1e"),
        (outcome.worst("head"), ".1e"),
        (outcome.changed, ".1f"),
        (outcome.ap50, ".2f"),
    )
    cells = "".join(f"{'' if figure is None else format(figure, form):>10}" for figure, form in figures)
    row = f"{outcome.backend:<12}{outcome.precision:<5}{cells}  "
    if outcome.failure:
        return row + "FAILED"
    return row + remark + (f"\n    {outcome.ap_test}" if outcome.ap_test else "")


def run(args: Namespace) -> int:
    from ..benchmarks import accuracy
    from ..benchmarks.provenance import Provenance
    from ..data.ownership import OwnedFiles
    from ..data.simulation import radar_scene
    from ..data.sources import expand
    from ..diagnostics.noninferiority import UNDECIDED
    from ..diagnostics.verify import SEEDS, Reference, candidates
    from ..engine.bundle import Bundle

    if args.strict and not args.dataset:
        raise DiffdetError("--strict asks for a verdict on AP, which needs labels; add --dataset")
    bundle = Bundle.open(args.bundle)
    owner = OwnedFiles("verify")
    if args.json:
        owner.check(args.json)
    samples = []
    sources: list[Source]
    if args.dataset:
        samples = options.read_samples(args.dataset, args)
        accuracy.unknown_classes(samples, bundle.manifest.classes)
        samples = accuracy.upright(samples) if bundle.manifest.upright else samples
        sources = [sample.image for sample in samples]
        about = f"{len(sources)} labelled images; AP50 is the mean of {SEEDS} seeds"
    elif args.images:
        sources = [*expand([str(args.images)])]
        about = f"{len(sources)} images"
    else:
        sources = [radar_scene(seed=seed)[0] for seed in range(_SIMULATED_SCENES)]
        about = f"{_SIMULATED_SCENES} simulated scenes (--images gives real ones)"

    pairs = candidates(bundle, args.backend, args.precision)
    reference = Reference(bundle, sources, samples, options.given(args, *options.SAMPLING, *options.SCENES))
    print(about, f"{'':<17}{'backbone':>10}{'head':>10}{'changed %':>10}{'AP50':>10}", sep="\n")
    print(_row(reference.outcome, "the reference, and its changes by chance"), flush=True)
    outcomes = [reference.outcome]
    if not reference.outcome.failure:
        for backend, precision in pairs:
            outcomes.append(reference.check(backend, precision))
            print(_row(outcomes[-1], "ok, simulated on the CPU" if backend == "simulator" else "ok"), flush=True)
    if args.json:
        provenance = Provenance.record(args.command_line, bundle, reference.outcome.backend)
        results = [outcome.to_json() for outcome in outcomes]
        owner.write_json(args.json, {"images": about, "results": results, "provenance": provenance.to_json()})

    failed = [outcome for outcome in outcomes if outcome.failure]
    for outcome in failed:
        options.print_error(f"{outcome.backend} {outcome.precision}: {outcome.failure}")
    if failed:
        return _FAILED
    if args.strict and any(outcome.ap_test and outcome.ap_test.verdict == UNDECIDED for outcome in outcomes):
        options.print_error("there are too few labelled objects to tell whether AP50 stays within its limit")
        return _UNDECIDED
    return 0
