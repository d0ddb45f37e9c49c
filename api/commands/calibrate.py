"""Calibrate a model on unlabelled images, for INT8 and for FP16 that cannot overflow."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..calibration import METHODS
from ..errors import plural
from . import options

if TYPE_CHECKING:
    from ..engine.bundle import Calibration
    from ..engine.settings import Options


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_bundle(parser)
    add(
        "--images",
        nargs="+",
        required=True,
        metavar="DIR",
        help="folders, files or globs of images like those that the model will see",
    )
    add(
        "--method",
        choices=METHODS,
        default="percentile",
        help="how each tensor's range is chosen (default: percentile)",
    )
    add(
        "--tolerance",
        type=options.number(float, 0, 100),
        default=1.0,
        metavar="PERCENT",
        help="the percentage of held-out detections that INT8 may change, beyond chance (default: 1)",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results to this file")
    options.add_scenes(parser)


def _print_summary(calibration: "Calibration") -> None:
    print(f"measured {calibration.method} ranges on {calibration.images} images or tiles")
    print(f"INT8: {calibration.int8_share:.1%} of the multiply-accumulates")
    print(f"kept in floating point: {', '.join(['geometry, norms, attention and output layers', *calibration.kept])}")
    print(f"on {calibration.held_out} held out, {calibration.loss:.1f}% of the detections change beyond chance")
    overflowing = [
        f"{plural(len(names), 'tensor')} of the {graph}" for graph, names in calibration.fp32_tensors.items() if names
    ]
    if overflowing:
        print(f"FP16: {' and '.join(overflowing)} could overflow, and will stay in FP32")
    else:
        print("FP16: nothing comes near overflow")


def run(args: Namespace) -> None:
    from ..benchmarks.provenance import Provenance
    from ..calibration.procedure import calibrate
    from ..data.ownership import OwnedFiles
    from ..data.sources import find_files
    from ..engine.bundle import Bundle

    bundle = Bundle.open(args.bundle)
    paths = find_files(args.images)
    owner = OwnedFiles("calibrate")
    if args.json:
        owner.check(args.json)
    scene_options = cast("Options", options.given(args, *options.SCENES))
    calibration = calibrate(bundle, paths, args.method, args.tolerance, scene_options)
    _print_summary(calibration)
    print(f"wrote {calibration.folder_for(bundle)}; next: {bundle.command('verify')} --images DIR")
    if args.json:
        provenance = Provenance.record(args.command_line, bundle, "onnxruntime")
        owner.write_json(args.json, {**asdict(calibration), "provenance": provenance.to_json()})
