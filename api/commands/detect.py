"""Detect objects in images, scenes, video files, cameras and network streams."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..errors import DiffdetError, require
from . import options

if TYPE_CHECKING:
    from ..engine.bundle import Bundle
    from ..engine.cluster import Cluster
    from ..engine.detector import Detector

_DEFAULT_FORMATS = ["json", "picture"]
_VIDEO_FORMATS = [*_DEFAULT_FORMATS, "csv"]
_FORMATS = [*_VIDEO_FORMATS, "dota", "yolo", "coco", "geojson"]


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="an image, a video, a folder, a glob pattern, camera:N, or the rtsp, http or udp address of a stream",
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="write result files into this folder; repeating a stopped run resumes it (default: print the detections)",
    )
    add(
        "--format",
        nargs="+",
        type=options.several(options.one_of(_FORMATS)),
        help=f"the files to write to --out, any of {', '.join(_FORMATS)} (default: json picture); "
        "csv also works without --out, and is then printed",
    )
    add(
        "--coco-ids",
        type=Path,
        metavar="FILE",
        help="for --format coco, take the image and category ids from this COCO annotation file",
    )
    options.add_model(parser)
    options.add_sampling(parser)
    add("--score", type=float, help="the lowest score kept, from 0 to 1 (default: the model's)")
    add(
        "--classes",
        type=options.several(str),
        action="extend",
        metavar="NAME,...",
        help="keep only these classes, by name or label (default: all)",
    )
    options.add_tuning(parser)
    add_video = parser.add_argument_group("video").add_argument
    add_video(
        "--frames",
        type=options.positive,
        metavar="N",
        help="stop each video or camera after N frames (default: at its end)",
    )
    add_video("--stride", type=options.positive, metavar="N", help="take every N-th frame (default: 1)")
    add_video(
        "--deadline-ms",
        type=options.number(float, 0),
        metavar="MS",
        help="take only as many DDIM steps per frame as fit into this many milliseconds, and at least one",
    )
    add_video("--track", action="store_true", help="give each object a stable id, and count the distinct objects")
    add_video(
        "--reconnects",
        type=options.number(int, 0),
        metavar="N",
        help="try to reconnect to a lost stream up to N times in a row (default: 5)",
    )
    add_cluster = parser.add_mutually_exclusive_group().add_argument
    add_cluster(
        "--workers",
        type=options.number(int, 1, 256),
        metavar="N",
        help="spread images and tiles over N local Dask processes",
    )
    add_cluster(
        "--scheduler", metavar="ADDRESS", help="spread images and tiles over a Dask cluster that sees the same files"
    )
    options.add_scenes(parser)


def _check_options(args: Namespace, formats: list[str], videos: list[str]) -> None:
    """Refuse options that do not go with each other or with the sources."""
    if args.format and not args.out and formats != ["csv"]:
        raise DiffdetError("--format chooses the files that are written to --out; add --out DIR")
    image_only_formats = [name for name in formats if name not in _VIDEO_FORMATS]
    if videos and image_only_formats:
        raise DiffdetError(
            f"{videos[0]} is video, and the format {image_only_formats[0]} is for images; use json, csv or picture"
        )
    if videos and (args.workers or args.scheduler):
        raise DiffdetError(f"{videos[0]} is video, which does not run on Dask; leave out --workers or --scheduler")
    if not videos and (args.track or args.stride or args.deadline_ms is not None):
        raise DiffdetError("--track, --stride and --deadline-ms are for video, and these sources are images")
    if args.track:
        require("--track", "track")


def _open_detector(args: Namespace, bundle: "Bundle") -> "Detector | Cluster":
    if not (args.workers or args.scheduler):
        from ..engine.detector import Detector

        return Detector(bundle, args.backend, args.precision)
    require("running on Dask", "dask")
    from ..engine.cluster import Cluster

    return Cluster(args.workers or args.scheduler, args.model, args.backend, args.precision)


def run(args: Namespace) -> int:
    from ..data.labels.coco import Coco
    from ..data.sources import find_sources
    from ..engine.bundle import open_model
    from ..engine.detection_run import DetectionRun, VideoOptions
    from ..engine.settings import Options
    from .printing import TablePrinter, print_failure, print_run_summary, print_video_summary

    formats = sorted({name for group in args.format or [_DEFAULT_FORMATS] for name in group})
    sources = find_sources(args.sources)
    _check_options(args, formats, sources.video_names)
    bundle = open_model(args.model)
    keywords = options.given(args, "score", "classes", *options.SAMPLING, *options.TUNING, *options.SCENES)
    video_options = VideoOptions(args.frames, args.stride, args.reconnects, args.deadline_ms, args.track)
    job = DetectionRun(bundle, sources, cast(Options, keywords), video_options, print_failure, print_video_summary)
    coco = Coco(args.coco_ids) if args.coco_ids else None

    with _open_detector(args, bundle) as detector:
        if args.out:
            totals = job.to_folder(detector, args.out, formats, coco)
        else:
            printer = TablePrinter(as_csv=formats == ["csv"], frame_columns=args.track or args.deadline_ms is not None)
            totals = job.to_sink(detector, printer)
        print_run_summary(totals, str(detector))
    return 2 if totals.failures else 0
