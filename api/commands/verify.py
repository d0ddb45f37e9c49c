"""Compare every back end and precision that runs here with FP32."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine import BACKENDS, PRECISIONS
from ..errors import DiffdetError
from . import options
from .options import one_of, several

if TYPE_CHECKING:
    from ..diagnostics.verify import Measurement
_FAILED, _UNDECIDED = 1, 3  # exit codes; every command exits with 2 on bad input


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_bundle(parser)
    add(
        "--dataset",
        type=Path,
        help="a labelled dataset, so that AP is compared too; for unlabelled images give only --images",
    )
    options.add_dataset(parser)
    add(
        "--backend",
        type=several(one_of(BACKENDS)),
        metavar="NAME,...",
        help="the back ends to check (default: all that run here)",
    )
    add(
        "--precision",
        type=several(one_of(PRECISIONS)),
        metavar="NAME,...",
        help="the precisions to check (default: all, with int8 if the model is calibrated)",
    )
    options.add_sampling(parser)
    add(
        "--strict",
        action="store_true",
        help="exit with code 3 if there are too few labelled objects to tell whether AP falls",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results to this file")
    options.add_scenes(parser)


def _cell(figure: float | None, number_format: str) -> str:
    text = "" if figure is None else format(figure, number_format)
    return f"{text:>10}"


def _print_header(description: str) -> None:
    print(description)
    print(f"{'':<17}{'largest error in':>20}{'detections':>12}")
    print(f"{'':<17}{'backbone':>10}{'head':>10}{'changed %':>12}{'AP50':>10}")


def _print_row(measurement: "Measurement", remark: str) -> None:
    errors = _cell(measurement.worst("backbone"), ".1e") + _cell(measurement.worst("head"), ".1e")
    detections = _cell(measurement.changed, ".1f") + _cell(measurement.ap50, ".2f")
    status = "FAILED" if measurement.failure else remark
    print(f"{measurement.backend:<12}{measurement.precision:<5}{errors}  {detections}  {status}", flush=True)
    if measurement.ap_test and not measurement.failure:
        print(f"    {measurement.ap_test}", flush=True)


def run(args: Namespace) -> int:
    from ..benchmarks.provenance import Provenance
    from ..data.ownership import OwnedFiles
    from ..diagnostics.verify import Inputs, Reference, candidates
    from ..engine.bundle import Bundle

    if args.strict and not args.dataset:
        raise DiffdetError("--strict asks for a verdict on AP, which needs labels; add --dataset")
    bundle = Bundle.open(args.bundle)
    owner = OwnedFiles("verify")
    if args.json:
        owner.check(args.json)
    if args.dataset:
        inputs = Inputs.labelled(options.read_samples(args.dataset, args), bundle)
    elif args.images:
        inputs = Inputs.unlabelled(args.images)
    else:
        inputs = Inputs.simulated()

    pairs = candidates(bundle, args.backend, args.precision)
    reference = Reference(bundle, inputs, options.given(args, *options.SAMPLING, *options.SCENES))
    _print_header(inputs.description)
    _print_row(reference.measurement, "the reference, and its changes by chance")
    measurements = [reference.measurement]
    if not reference.measurement.failure:
        for backend, precision in pairs:
            measurement = reference.check(backend, precision)
            _print_row(measurement, "ok, simulated on the CPU" if backend == "simulator" else "ok")
            measurements.append(measurement)
    if args.json:
        provenance = Provenance.record(args.command_line, bundle, reference.measurement.backend).to_json()
        results = [measurement.to_json() for measurement in measurements]
        owner.write_json(args.json, {"images": inputs.description, "results": results, "provenance": provenance})

    failed = [measurement for measurement in measurements if measurement.failure]
    for measurement in failed:
        options.print_error(f"{measurement.backend} {measurement.precision}: {measurement.failure}")
    if failed:
        return _FAILED
    if args.strict and any(measurement.is_undecided for measurement in measurements):
        options.print_error("there are too few labelled objects to tell whether AP50 stays within its limit")
        return _UNDECIDED
    return 0
