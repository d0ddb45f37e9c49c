"""Detect objects in images, scenes, video files, cameras and network streams."""

import functools
import logging
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ..errors import DiffdetError, require
from . import options

if TYPE_CHECKING:
    from ..data.recording import AddFrame
    from ..data.results import Detections, FrameResult
    from ..data.scenes import Pixels
    from ..data.tracking import Tracker
    from ..data.video import Video
    from ..engine.bundle import Bundle
    from ..engine.cluster import Cluster
    from ..engine.detector import Detector

log = logging.getLogger(__name__)
_USUAL = ["json", "picture"]
_OF_VIDEO = [*_USUAL, "csv"]
_FORMATS = [*_OF_VIDEO, "dota", "yolo", "coco", "geojson"]


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="an image, a video, a folder, a glob, camera:N, or an rtsp, http or udp address",
    )
    add("--out", type=Path, metavar="DIR", help="write files here, and resume if stopped; otherwise print")
    add(
        "--format",
        nargs="+",
        type=options.several(options.one_of(_FORMATS)),
        help=f"what --out gets, of {', '.join(_FORMATS)} (default: json picture); csv can also be printed",
    )
    add("--coco-ids", type=Path, metavar="FILE", help="an annotation file, whose ids the format coco then uses")
    options.add_model(parser)
    options.add_sampling(parser)
    add("--score", type=float, help="the lowest score kept (default: the bundle's)")
    add(
        "--classes",
        type=options.several(str),
        action="extend",
        metavar="NAME,...",
        help="keep only these (default: all)",
    )
    options.add_tuning(parser)
    video = parser.add_argument_group("video").add_argument
    video("--frames", type=options.positive, metavar="N", help="stop each video or camera after this many")
    video("--stride", type=options.positive, metavar="N", help="take every N-th frame")
    video("--deadline-ms", type=options.number(float, 0), metavar="MS", help="take only the steps that fit into this")
    video("--track", action="store_true", help="give each object a stable id, and count the distinct ones")
    video(
        "--reconnects", type=options.number(int, 0), metavar="N", help="attempts in a row at a lost stream (default: 5)"
    )
    cluster = parser.add_mutually_exclusive_group().add_argument
    cluster("--workers", type=options.number(int, 1, 256), help="spread images and tiles over local Dask processes")
    cluster("--scheduler", metavar="ADDRESS", help="spread them over a Dask cluster that sees the same files")
    options.add_scenes(parser)


class _Run:
    """Counts what is done. A source that fails is reported, and the rest go on."""

    def __init__(self, chosen: dict[str, Any], args: Namespace) -> None:
        self._options, self._args = chosen, args
        self.pictures = self.objects = self.failures = 0

    def _fail(self, error: DiffdetError) -> None:
        from ..data.progress import progress_hidden

        with progress_hidden():
            options.print_error(error)
        self.failures += 1

    def _count(self, found: "Detections") -> None:
        self.pictures += 1
        self.objects += len(found)

    def images(
        self, detector: "Detector | Cluster", paths: list[Path], write: "Callable[[Path, Pixels, Detections], None]"
    ) -> None:
        from ..data.progress import progress

        with progress(None, "detecting", len(paths)) as bar:
            results = detector.stream(paths, advance=bar.update, **self._options)
            for path, (image, found) in zip(paths, results, strict=True):
                try:
                    if isinstance(found, DiffdetError):
                        raise found
                    write(path, cast("Pixels", image), found)  # a file is never a GPU image
                    self._count(found)
                except DiffdetError as error:
                    self._fail(error)

    def video(
        self, detector: "Detector", name: str, recording: "Callable[[Video], AbstractContextManager[AddFrame]]"
    ) -> bool:
        """Whether all of it was done. The frames before an error in the video are kept."""
        from ..data.progress import progress
        from ..data.tracking import Tracker
        from ..data.video import Video

        args, failures = self._args, self.failures
        read_options = options.given(args, *options.READING, "stride", "reconnects")
        chosen = {key: value for key, value in self._options.items() if key not in options.READING}
        tracker = Tracker() if args.track else None
        try:
            with Video(name, **read_options) as video, ExitStack() as stack:
                summary = _VideoSummary(video, args.deadline_ms, tracker)
                stack.callback(summary.report)  # also after Ctrl-C
                results = detector.watch(
                    video, deadline_ms=args.deadline_ms, tracker=tracker, frames=args.frames, **chosen
                )
                add, total = None, args.frames or video.frames
                for result in progress(self._until_error(results), options.printable(video.name), total, "frame"):
                    add = add or stack.enter_context(recording(video))  # no frame, no files
                    add(result)
                    summary.add(result)
                    self._count(result.detections)
        except DiffdetError as error:
            self._fail(error)
        return self.failures == failures

    def _until_error(self, results: "Iterator[FrameResult]") -> "Iterator[FrameResult]":
        """An error only ends the results, so that the files of the frames before it are finished."""
        try:
            yield from results
        except DiffdetError as error:
            self._fail(error)


class _VideoSummary:
    """What one video dropped, how it met its deadline, and how many distinct objects it showed."""

    def __init__(self, video: "Video", deadline_ms: float | None, tracker: "Tracker | None") -> None:
        self._video, self._deadline_ms, self._tracker = video, deadline_ms, tracker
        self._frames = self._steps = self._late = self._late_at_once = 0

    def add(self, result: "FrameResult") -> None:
        self._frames += 1
        self._steps += result.steps
        self._late += result.late
        self._late_at_once += result.late and result.steps == 1

    def report(self) -> None:
        if not self._frames:
            return
        parts = []
        if self._video.live:
            parts.append(f"{self._video.dropped} dropped")
        if self._deadline_ms is not None:
            parts.append(
                f"{self._steps / self._frames:.1f} steps a frame; {self._late} took over {self._deadline_ms:g} ms, "
                f"{self._late_at_once} of them with only one step"
            )
        if self._tracker:
            counts = ", ".join(f"{name} {count}" for name, count in self._tracker.counts.items())
            parts.append(f"distinct objects: {counts or 'none'}")
        if parts:
            log.info("%s", options.printable(f"{self._video.name}: {self._frames} frames; {'; '.join(parts)}"))


def _check(args: Namespace, kinds: list[str], videos: list[str]) -> None:
    if args.format and not args.out and kinds != ["csv"]:
        raise DiffdetError("--format chooses the files that --out gets; add --out DIR")
    if videos and (set(kinds) - set(_OF_VIDEO) or args.workers or args.scheduler):
        raise DiffdetError(
            f"{videos[0]} is video, which takes only json, csv and picture, and no Dask; run it by itself"
        )
    if not videos and (args.track or args.stride or args.deadline_ms is not None):
        raise DiffdetError("--track, --stride and --deadline-ms are for video, and these sources are images")
    if args.track:
        require("--track", "track")


def _open(args: Namespace, bundle: "Bundle") -> "Detector | Cluster":
    if not (args.workers or args.scheduler):
        from ..engine.detector import Detector

        return Detector(bundle, args.backend, args.precision)
    require("running on Dask", "dask")
    from ..engine.cluster import Cluster

    return Cluster(args.workers or args.scheduler, args.model, args.backend, args.precision)


def run(args: Namespace) -> int:
    from ..data.labels.coco import Coco
    from ..data.outputs import ResultFolder, take_turn
    from ..data.recording import camera_recording
    from ..data.sources import IMAGES, VIDEOS, camera_name, expand, is_camera, is_video
    from ..engine.bundle import Variant, open_model
    from ..engine.detector import Detector
    from ..engine.settings import Settings
    from .printing import Printer

    kinds = sorted({kind for group in args.format or [_USUAL] for kind in group})
    cameras = [name for name in args.sources if is_camera(name)]
    paths = expand([name for name in args.sources if name not in cameras], (*IMAGES, *VIDEOS))
    _check(args, kinds, [*map(camera_name, cameras), *(str(path) for path in paths if is_video(path))])
    bundle = open_model(args.model)
    chosen = options.given(args, "score", "classes", *options.SAMPLING, *options.TUNING, *options.SCENES)
    settings, coco = Settings.of(bundle.manifest, chosen), args.coco_ids and Coco(args.coco_ids)  # type: ignore[arg-type]

    with _open(args, bundle) as detector:
        job, start = _Run(chosen, args), time.monotonic()
        printer = Printer(kinds == ["csv"] and not args.out, args.track or args.deadline_ms is not None)
        with ExitStack() as stack:
            folder, waiting = None, paths
            if args.out and paths:
                model = Variant(bundle, detector.precision).key, detector.backend, detector.precision
                key = repr((model, settings, args.frames, args.stride, args.deadline_ms, args.track))
                journal = stack.enter_context(take_turn(args.out))
                folder = ResultFolder(args.out, journal, paths, kinds, detector.classes, key, coco)
                waiting, start = folder.unfinished(), time.monotonic()
                if len(waiting) < len(paths):
                    log.info("%d of %d files were finished by an earlier run", len(paths) - len(waiting), len(paths))
            job.images(
                detector, [path for path in waiting if not is_video(path)], folder.write if folder else printer.image
            )
            for path in filter(is_video, waiting):
                assert isinstance(detector, Detector)
                if job.video(detector, str(path), folder.frames if folder else printer.frames) and folder:
                    folder.finish_video(path)
            if folder:
                folder.finish()
        # A camera needs no turn in the folder, so several may record into it at once.
        recording = functools.partial(camera_recording, folder=args.out, kinds=kinds) if args.out else printer.frames
        with suppress(KeyboardInterrupt):  # that is how a camera's run ends
            for camera in cameras:
                assert isinstance(detector, Detector)
                job.video(detector, camera, recording)
        if job.pictures:
            rate = job.pictures / (time.monotonic() - start)
            failed = f"; {job.failures} failed" if job.failures else ""
            log.info("%d objects in %d images, %.3g a second (%s)%s", job.objects, job.pictures, rate, detector, failed)
    return 2 if job.failures else 0
