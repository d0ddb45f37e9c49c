"""Measure latency, throughput and memory, beside other ways to run the same model."""

import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..engine import ENGINE_PRECISIONS, PRECISIONS
from ..errors import DiffdetError, require
from . import options

if TYPE_CHECKING:
    from ..data.ownership import Owner
    from ..engine.settings import Options

# family, classes, image (width, height), boxes
_JOBS = {
    "reference": ("rediffdet-baseline", 15, (1024, 1024), 900),
    "diffusiondet": ("diffusiondet", 80, (1216, 800), 300),
}
_PEERS = ("eager", "compile", "openvino", "tensorrt", "diffdet")


def _size(text: str) -> tuple[int, ...]:
    sides = tuple(map(options.number(int, 1, 8192), text.lower().split("x")))
    if len(sides) > 2:
        raise ArgumentTypeError(f"must be WIDTHxHEIGHT, not {text}")
    return (sides * 2)[:2]


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser)
    add("--job", choices=list(_JOBS), help="instead of --model, a full-size model with random weights")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--image", type=Path, metavar="FILE", help="default: a simulated scene")
    source.add_argument(
        "--size", type=_size, metavar="WxH", help="of the simulated scene (default: 640x512, or the job's)"
    )
    options.add_sampling(parser)
    add(
        "--batch",
        type=options.several(options.number(int, 1, 64)),
        default=[1],
        metavar="N,N",
        help="batch sizes for throughput (default: 1)",
    )
    add("--seconds", type=options.number(float, 0, 600), default=2.0, help="spent on each figure (default: 2)")
    add(
        "--peers",
        type=options.several(options.one_of(_PEERS)),
        nargs="?",
        const=_PEERS,
        metavar="P,P",
        help=f"also time other ways to run the model, which takes minutes: {', '.join(_PEERS)} (default: all)",
    )
    add(
        "--peer-precision",
        type=options.several(options.one_of(PRECISIONS)),
        metavar="P,P",
        help="of the peers on a CPU (default: all that they offer)",
    )
    add("--kernels", action="store_true", help="also time each of our kernels, on a GPU")
    add("--plan", action="store_true", help="time nothing, and count a GPU frame's launches and bytes; needs no GPU")
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def _use_job(args: Namespace) -> None:
    if args.model:
        raise DiffdetError("--job makes its own model; leave out --model")
    from ..data.files import user_cache
    from ..engine.backends.selection import best_backend

    graphs = args.plan or (args.backend or best_backend()) != "torch"
    require("--job", "export" if graphs else "torch")
    from ..benchmarks.jobs import job_bundle

    family, classes, size, boxes = _JOBS[args.job]
    args.model = job_bundle(family, classes, user_cache() / "jobs", graphs)
    if args.precision == "int8" and graphs:
        from ..calibration.procedure import calibrate_for_timing

        calibrate_for_timing(args.model)
    args.size, args.boxes = args.size or size, boxes if args.boxes is None else args.boxes


def _show_plan(args: Namespace, owner: "Owner") -> None:
    if args.peers or args.kernels or len(args.batch) > 1 or args.backend not in (None, "tensorrt"):
        raise DiffdetError("--plan times nothing; leave out --peers, --kernels and --backend, and give one --batch")
    if args.precision not in (None, *ENGINE_PRECISIONS):
        raise DiffdetError(f"an engine has no {args.precision}; choose from {', '.join(ENGINE_PRECISIONS)}")
    from ..benchmarks.plan import plan
    from ..data.images import read_image
    from ..engine.backends.tensorrt.inspection import planner
    from ..engine.bundle import Bundle
    from ..engine.settings import Settings

    planner()  # refuses before a job's model is made
    if args.job:
        _use_job(args)
    bundle = Bundle.open(args.model)
    width, height = args.size or (640, 512)
    if args.image:
        height, width = read_image(args.image).shape[:2]
    settings = Settings.of(bundle.manifest, cast("Options", options.given(args, *options.SAMPLING)))
    precision = args.precision or bundle.manifest.precisions.get("tensorrt", "fp16")
    plans = plan(bundle, precision, settings, (height, width), args.batch[0])
    print(plans)
    if args.json:
        owner.write_json(args.json, plans.to_json())


def run(args: Namespace) -> None:
    from ..benchmarks import machine
    from ..benchmarks.latency import benchmark
    from ..data.drawing import write_picture
    from ..data.images import read_image
    from ..data.ownership import Owner
    from ..data.simulation import radar_scene
    from ..engine.cuda import driver

    owner = Owner("bench")
    if args.json:
        owner.check(args.json)
    if args.plan:
        _show_plan(args, owner)
        return
    if args.peer_precision and not args.peers:
        raise DiffdetError("--peer-precision chooses among the peers; add --peers")
    if args.kernels:
        require("timing kernels", "torch")
        gpu = driver.first_gpu()
        if obstacle := driver.kernel_obstacle(gpu) if gpu else "there is no GPU; leave it out":
            raise DiffdetError(f"--kernels cannot run: {obstacle}")
    if args.job:
        _use_job(args)
    with tempfile.TemporaryDirectory() as scratch, options.open_detector(args) as detector:
        path = args.image or Path(scratch, "scene.jpg")
        if not args.image:
            write_picture(path, radar_scene(*(args.size or (640, 512))[::-1])[0])
        # A frame is not tiled, and every score is kept, so that the time does not depend on how much a model finds.
        sampling = {**options.given(args, *options.SAMPLING), "score": 0, "tile": 0}
        size = read_image(path).shape[:2]
        sampling["boxes"] = detector.settings(**sampling).for_tile(size).boxes  # chosen boxes are never split
        settings = detector.settings(**sampling)
        canvas = settings.manifest.resize.canvas(size)
        print(f"{detector}; {size[1]} x {size[0]} as {canvas[1]} x {canvas[0]}; {settings}", flush=True)
        report = benchmark(args.model, detector, path, args.batch, args.seconds, **sampling)
        if args.peers:
            from ..benchmarks.comparison import Comparison

            comparison = Comparison(args.model, detector, read_image(path), sampling)
            comparison.add_to(report, args.peers, args.peer_precision or PRECISIONS, args.seconds)
    if args.kernels:
        from ..benchmarks.kernels import time_kernels

        report.kernels = time_kernels(args.seconds / 4)
    print(report)
    if args.json:
        shapes = {"image_hw": size, "canvas_hw": canvas, "steps": settings.steps, "boxes": settings.boxes}
        about = {name: getattr(detector, name) for name in ("family", "backend", "precision", "device")}
        owner.write_json(
            args.json,
            {**about, **shapes, "ensemble": settings.ensemble, "machine": machine.describe(), **asdict(report)},
        )
