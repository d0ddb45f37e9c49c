"""Detect objects in images, scenes, video files and cameras."""

import functools
import itertools
import logging
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ..errors import DiffdetError, require
from . import options

if TYPE_CHECKING:
    from ..data.outputs import ResultFolder
    from ..data.recording import AddFrame
    from ..data.results import Detections
    from ..data.scenes import Pixels
    from ..data.video import Frame, Video
    from ..engine.cluster import Cluster
    from ..engine.detector import Detector

log = logging.getLogger(__name__)
_USUAL = ["json", "picture"]
_FORMATS = [*_USUAL, "dota", "yolo", "coco", "geojson"]


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an image, a video, a folder, a glob, or camera:N")
    add("--out", type=Path, metavar="DIR", help="write files here, and resume if stopped; otherwise print")
    add(
        "--format",
        nargs="+",
        type=options.several(options.one_of(_FORMATS)),
        help=f"what --out gets, of {', '.join(_FORMATS)} (default: json picture)",
    )
    add("--coco-ids", type=Path, metavar="FILE", help="an annotation file, whose ids the format coco then uses")
    options.add_model(parser)
    options.add_sampling(parser)
    add("--score", type=float, help="the lowest score kept (default: 0.3)")
    add("--frames", type=options.positive, metavar="N", help="stop each video or camera after this many")
    cluster = parser.add_mutually_exclusive_group().add_argument
    cluster("--workers", type=options.number(int, 1, 256), help="spread images and tiles over local Dask processes")
    cluster("--scheduler", metavar="ADDRESS", help="spread them over a Dask cluster that sees the same files")
    options.add_scenes(parser)


def _print(name: object, found: "Detections") -> None:
    from ..data.progress import aside

    with aside():
        for label, score, box in zip(found.names, found.scores, found.boxes, strict=True):
            numbers = f"{score:.3f}", *(f"{x:.1f}" for x in box[:4]), f"{box[4]:.4f}"
            print(options.printable(name), options.printable(label), *numbers, sep="\t")
        sys.stdout.flush()


def _printing(video: "Video") -> "AbstractContextManager[AddFrame]":
    return nullcontext(lambda frame, found: _print(f"{video.name}#{frame.number}", found))


class _Run:
    """Counts what is done. A source that fails is reported, and the rest go on."""

    def __init__(self, chosen: dict[str, Any], frames: int | None) -> None:
        self._options, self._limit = chosen, frames
        self.pictures = self.objects = self.failures = 0

    def _fail(self, error: DiffdetError) -> None:
        from ..data.progress import aside

        with aside():
            options.report(error)
        self.failures += 1

    def _count(self, found: "Detections") -> None:
        self.pictures += 1
        self.objects += len(found)

    def images(self, detector: "Detector | Cluster", paths: list[Path], folder: "ResultFolder | None") -> None:
        from ..data.progress import progress

        with progress(None, "detecting", len(paths)) as bar:
            results = detector.stream(paths, advance=bar.update, **self._options)
            for path, (image, found) in zip(paths, results, strict=True):
                try:
                    if isinstance(found, DiffdetError):
                        raise found
                    if folder:
                        folder.write(path, cast("Pixels", image), found)  # a file is never a GPU image
                    else:
                        _print(path, found)
                    self._count(found)
                except DiffdetError as error:
                    self._fail(error)

    def video(
        self, detector: "Detector", name: str, recording: "Callable[[Video], AbstractContextManager[AddFrame]]"
    ) -> bool:
        """Whether all of it was done. The frames before an error in the video are kept."""
        from ..data.progress import progress
        from ..data.video import Video

        failures = self.failures
        reading = {key: value for key, value in self._options.items() if key in options.READING}
        try:
            with Video(name, **reading) as video, ExitStack() as stack:
                add, total = None, self._limit or video.frames
                for frame, found in progress(self._detect_in(detector, video), options.printable(name), total, "frame"):
                    add = add or stack.enter_context(recording(video))  # no frame, no files
                    add(frame, found)
                    self._count(found)
        except DiffdetError as error:
            self._fail(error)
        return self.failures == failures

    def _frames(self, video: "Video") -> "Iterator[Frame]":
        """An error only ends the frames, so that those still on their way through the detector are finished."""
        try:
            yield from itertools.islice(video.timed(), self._limit)
        except DiffdetError as error:
            self._fail(error)

    def _detect_in(self, detector: "Detector", video: "Video") -> "Iterator[tuple[Frame, Detections]]":
        chosen = {key: value for key, value in self._options.items() if key not in options.READING}
        if video.live:  # a stream would hold each result back until the next frame is on its way
            for frame in self._frames(video):
                yield frame, detector(frame.pixels, **chosen)
            return
        waiting: deque[Frame] = deque()

        def pixels() -> Iterator[Any]:
            for frame in self._frames(video):
                waiting.append(frame)
                yield frame.pixels

        for _, found in detector.stream(pixels(), **chosen):
            frame = waiting.popleft()
            if isinstance(found, DiffdetError):
                self._fail(DiffdetError(f"{video.name}, frame {frame.number}: {found}"))
                return
            yield frame, found


def _open(args: Namespace) -> "Detector | Cluster":
    if not (args.workers or args.scheduler):
        return options.open_detector(args)
    require("running on Dask", "dask")
    from ..engine.cluster import Cluster

    return Cluster(args.workers or args.scheduler, args.model, args.backend, args.precision)


def run(args: Namespace) -> int:
    from ..data.labels.coco import Coco
    from ..data.outputs import ResultFolder, take_turn
    from ..data.recording import camera_recording
    from ..data.sources import CAMERA, IMAGES, VIDEOS, expand, is_video
    from ..engine.bundle import Bundle, Variant
    from ..engine.detector import Detector
    from ..engine.settings import Settings

    if args.format and not args.out:
        raise DiffdetError("--format chooses the files that --out gets; add --out DIR")
    kinds = sorted({kind for group in args.format or [_USUAL] for kind in group})
    cameras = [name for name in args.sources if name.startswith(CAMERA)]
    paths = expand([name for name in args.sources if name not in cameras], (*IMAGES, *VIDEOS))
    moving = cameras or list(filter(is_video, paths))
    if moving and (set(kinds) - set(_USUAL) or args.workers or args.scheduler):
        raise DiffdetError(f"{moving[0]} is video, which takes only json and picture, and no Dask; run it by itself")
    bundle, chosen = Bundle.open(args.model), options.given(args, "score", *options.SAMPLING, *options.SCENES)
    settings, coco = Settings.of(bundle.manifest, chosen), args.coco_ids and Coco(args.coco_ids)  # type: ignore[arg-type]

    with _open(args) as detector:
        job, start = _Run(chosen, args.frames), time.monotonic()
        with ExitStack() as stack:
            folder, waiting = None, paths
            if args.out and paths:
                model = Variant(bundle, detector.precision).key, detector.backend, detector.precision
                journal, key = stack.enter_context(take_turn(args.out)), repr((model, settings, args.frames))
                folder = ResultFolder(args.out, journal, paths, kinds, detector.classes, key, coco)
                waiting, start = folder.unfinished(), time.monotonic()
                if len(waiting) < len(paths):
                    log.info("%d of %d files were finished by an earlier run", len(paths) - len(waiting), len(paths))
            job.images(detector, [path for path in waiting if not is_video(path)], folder)
            for path in filter(is_video, waiting):
                assert isinstance(detector, Detector)
                if job.video(detector, str(path), folder.frames if folder else _printing) and folder:
                    folder.finish_video(path)
            if folder:
                folder.finish()
        # A camera needs no turn in the folder, so several may record into it at once.
        recording = functools.partial(camera_recording, folder=args.out, kinds=kinds) if args.out else _printing
        with suppress(KeyboardInterrupt):  # that is how a camera's run ends
            for camera in cameras:
                assert isinstance(detector, Detector)
                job.video(detector, camera, recording)
        if job.pictures:
            rate = job.pictures / (time.monotonic() - start)
            failed = f"; {job.failures} failed" if job.failures else ""
            log.info("%d objects in %d images, %.3g a second (%s)%s", job.objects, job.pictures, rate, detector, failed)
    return 2 if job.failures else 0
