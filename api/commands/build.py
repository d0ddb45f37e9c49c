"""Compile a bundle's graphs to TensorRT engines."""

from argparse import ArgumentParser, Namespace

from ..engine import ENGINE_PRECISIONS
from .options import add_bundle, number


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_bundle(parser)
    add("--precision", choices=ENGINE_PRECISIONS, default="fp16", help="the engines' precision (default: fp16)")
    add("--max-batch", type=number(int, 1, 64), default=1, metavar="N", help="the most images in a batch (default: 1)")
    add(
        "--max-boxes",
        type=number(int, 1, 10_000),
        metavar="N",
        help="the most noisy boxes for an image (default: as many as the largest image gets)",
    )
    add(
        "--max-size",
        type=number(int, 32, 4096),
        metavar="PIXELS",
        help="the longest side of an image after resizing (default: the model's)",
    )


def run(args: Namespace) -> None:
    from ..engine.backends.tensorrt.builder import build
    from ..engine.backends.tensorrt.store import Profile
    from ..engine.bundle import Bundle

    bundle = Bundle.open(args.bundle)
    profile = Profile.of(bundle, args.max_batch, args.max_boxes, args.max_size)
    print(build(bundle, args.precision, profile))
