"""Write the whole detector as one ONNX file, for DeepStream, Triton and C++."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import cast

from ..engine import ENGINE_PRECISIONS
from . import options


def parse_size(text: str) -> tuple[int, int]:
    """Return the width and the height from text such as "640x512". One number stands for a square."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX\N{MULTIPLICATION SIGN},*]\s*(\d{1,9})\s*)?", text)
    if not match:
        raise ArgumentTypeError(f"must be the width and the height, as in 640x512, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_bundle(parser)
    add("--out", type=Path, required=True, metavar="DIR", help="where to write the package: a new or empty folder")
    add(
        "--size",
        type=parse_size,
        required=True,
        metavar="WxH",
        help="the input's width and height in pixels; the packaged model does not scale its input",
    )
    options.add_sampling(parser)
    add("--score", type=float, help="the lowest score in the output (default: the bundle's)")
    add(
        "--precision",
        type=str.lower,
        choices=ENGINE_PRECISIONS,
        default="fp32",
        help="the precision of the network; int8 needs 'diffdet calibrate' first (default: fp32)",
    )
    add("--batch", type=int, default=1, metavar="N", help="the number of images in each input (default: 1)")
    add("--max-detections", type=int, metavar="N", help="the output's rows for each image (default: as many as boxes)")
    add("--image", type=Path, metavar="FILE", help="the image for the test input (default: a simulated radar scene)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--plugin", action="store_true", help="pool with diffdet's TensorRT plugin, and copy its library")
    form.add_argument("--cpu", action="store_true", help="optimise the file for a CPU; TensorRT cannot run the result")


def run(args: Namespace) -> None:
    from ..engine.bundle import Bundle, BundleAtPrecision
    from ..engine.graphs.plan import PLUGIN, STANDARD
    from ..engine.settings import Options, Settings
    from ..export.package.graph import CPU, INPUT, OUTPUT, Package
    from ..export.package.writing import write_package

    bundle = Bundle.open(args.bundle)
    settings = Settings.of(bundle.manifest, cast(Options, options.given(args, *options.SAMPLING, "score")))
    width, height = args.size
    package = Package.of(settings, width, height, args.batch, args.max_detections)
    pooling = STANDARD
    if args.plugin:
        pooling = PLUGIN
    elif args.cpu:
        pooling = CPU
    write_package(BundleAtPrecision(bundle, args.precision), package, args.out, pooling, args.image)

    shapes = f"input {INPUT} {package.input_shape}, output {OUTPUT} {package.output_shape}"
    print(f"wrote {options.printable(args.out)}: {shapes}; {args.precision}, {package.settings}")
