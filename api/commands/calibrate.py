"""Measure a model on unlabelled images, for INT8 and for FP16 that cannot overflow."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from ..calibration import METHODS
from . import options


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_bundle(parser)
    add("--images", nargs="+", required=True, metavar="DIR", help="folders, files or globs like those it will meet")
    add("--method", choices=METHODS, default="percentile", help="how ranges are chosen (default: percentile)")
    add(
        "--tolerance",
        type=options.number(float, 0, 100),
        default=1.0,
        metavar="PERCENT",
        help="of the held-out detections that INT8 may change, beyond chance (default: 1)",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    options.add_scenes(parser)


def run(args: Namespace) -> None:
    from ..benchmarks.provenance import Provenance
    from ..calibration.procedure import calibrate
    from ..data.ownership import OwnedFiles
    from ..data.sources import expand
    from ..engine.bundle import Bundle

    bundle, paths = Bundle.open(args.bundle), expand(args.images)
    owner = OwnedFiles("calibrate")
    if args.json:
        owner.check(args.json)
    result = calibrate(bundle, paths, args.method, args.tolerance, options.given(args, *options.SCENES))  # type: ignore[arg-type]
    print(f"{result.method} ranges from {result.images} images")
    print(f"INT8: {result.int8_share:.1%} of the multiply-accumulates")
    print(f"kept in floating point: {', '.join(['geometry, norms, attention and output layers', *result.kept])}")
    print(f"on {result.held_out} other images, {result.loss:.1f}% of the detections change beyond chance")
    overflowing = [f"{len(names)} tensors of the {graph}" for graph, names in result.fp32_tensors.items() if names]
    if overflowing:
        print(f"FP16: {' and '.join(overflowing)} could overflow, and stay in FP32")
    else:
        print("FP16: nothing comes near overflow")
    print(f"wrote {result.folder_for(bundle)}; next: {bundle.command('verify')} --images DIR")
    if args.json:
        provenance = Provenance.record(args.command_line, bundle, "onnxruntime")
        owner.write_json(args.json, {**asdict(result), "provenance": provenance.to_json()})
