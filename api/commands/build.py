"""Compile a bundle's graphs to TensorRT engines."""

from argparse import ArgumentParser, Namespace

from ..engine import ENGINE_PRECISIONS
from .options import add_bundle, number


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_bundle(parser)
    add("--precision", choices=ENGINE_PRECISIONS, default="fp16", help="default: fp16")
    add("--max-batch", type=number(int, 1, 64), default=1, help="default: 1")
    add("--max-boxes", type=number(int, 1, 10_000), help="default: what the largest image gets")
    add("--max-size", type=number(int, 32, 4096), help="the longest side after resizing (default: the bundle's)")


def run(args: Namespace) -> None:
    from ..engine.backends.tensorrt.builder import build
    from ..engine.backends.tensorrt.store import Profile
    from ..engine.bundle import Bundle

    bundle = Bundle.open(args.bundle)
    engines = build(bundle, args.precision, Profile.of(bundle, args.max_batch, args.max_boxes, args.max_size))
    print(engines)
