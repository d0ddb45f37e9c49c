"""Measure latency, throughput and memory, beside other ways to run the same model."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import cast

from ..benchmarks import JOBS
from ..engine import PRECISIONS
from ..errors import DiffdetError
from . import options
from .package import parse_size

_PEERS = ("eager", "compile", "openvino", "tensorrt", "diffdet")
_MAX_SIDE = 8192


def _size(text: str) -> tuple[int, int]:
    width, height = parse_size(text)
    if not (1 <= width <= _MAX_SIDE and 1 <= height <= _MAX_SIDE):
        raise ArgumentTypeError(f"each side must be from 1 to {_MAX_SIDE} pixels, not {text}")
    return width, height


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser)
    add("--job", choices=list(JOBS), help="time a full-size model with random weights, instead of --model")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--image", type=Path, metavar="FILE", help="the image to time (default: a simulated scene)")
    source.add_argument(
        "--size",
        type=_size,
        metavar="WxH",
        help="the simulated scene's size in pixels (default: 640x512, or the job's)",
    )
    options.add_sampling(parser)
    add(
        "--batch",
        type=options.several(options.number(int, 1, 64)),
        default=[1],
        metavar="N,N",
        help="the batch sizes at which to measure throughput (default: 1)",
    )
    add(
        "--seconds",
        type=options.number(float, 0, 600),
        default=2.0,
        help="the time to spend on each figure (default: 2)",
    )
    add(
        "--peers",
        type=options.several(options.one_of(_PEERS)),
        nargs="?",
        const=_PEERS,
        metavar="NAME,...",
        help=f"also time other ways to run the model, which takes minutes: {', '.join(_PEERS)} (default: all)",
    )
    add(
        "--peer-precision",
        type=options.several(options.one_of(PRECISIONS)),
        metavar="NAME,...",
        help="on a CPU, time the peers only in these precisions (default: all that they offer)",
    )
    add("--kernels", action="store_true", help="also time diffdet's RoIAlign and NMS kernels; needs a GPU")
    add(
        "--plan",
        action="store_true",
        help="count a GPU frame's kernel launches and memory traffic instead of timing; needs no GPU",
    )
    add("--json", type=Path, metavar="FILE", help="also write the results to this JSON file")


def _check_combination(args: Namespace) -> None:
    if args.job and args.model:
        raise DiffdetError("--job makes its own model; leave out --model")
    if args.plan and (args.peers or args.kernels or len(args.batch) > 1 or args.backend not in (None, "tensorrt")):
        raise DiffdetError("--plan times nothing; leave out --peers, --kernels and --backend, and give one --batch")
    if args.peer_precision and not args.peers:
        raise DiffdetError("--peer-precision chooses among the peers; add --peers")


def run(args: Namespace) -> None:
    from ..benchmarks import bench
    from ..data.ownership import OwnedFiles
    from ..engine.settings import Options

    _check_combination(args)
    owner = OwnedFiles("bench")
    if args.json:
        owner.check(args.json)
    request = bench.Request(
        sampling=cast(Options, options.given(args, *options.SAMPLING)),
        batches=args.batch,
        peer_precisions=args.peer_precision or PRECISIONS,
        command=args.command_line,
        **options.given(args, "model", "job", "backend", "precision", "image", "size", "seconds", "peers", "kernels"),
    )
    result = bench.count_traffic(request) if args.plan else bench.measure(request, partial(print, flush=True))
    print(result.figures)
    if args.json:
        owner.write_json(args.json, result.record)
