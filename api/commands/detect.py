"""Detect objects in images, scenes, video files and cameras."""

import itertools
import logging
import time
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import DiffdetError, require
from . import options

if TYPE_CHECKING:
    from ..data.outputs import ResultFolder
    from ..data.results import Detections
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
            print(name, label, f"{score:.3f}", *(f"{x:.1f}" for x in box[:4]), f"{box[4]:.4f}", sep="\t")


class _Run:
    """Counts what is done. A source that fails is reported, and the rest go on."""

    def __init__(self, folder: "ResultFolder | None", chosen: dict[str, Any]) -> None:
        self._folder, self._options = folder, chosen
        self.pictures = self.objects = self.failures = 0

    def _fail(self, error: DiffdetError) -> None:
        from ..data.progress import aside

        with aside():
            options.report(error)
        self.failures += 1

    def images(self, detector: "Detector | Cluster", paths: list[Path]) -> None:
        from ..data.progress import progress

        with progress(None, "detecting", len(paths)) as bar:
            for path, (image, found) in zip(
                paths, detector.stream(paths, advance=bar.update, **self._options), strict=True
            ):
                try:
                    if isinstance(found, DiffdetError):
                        raise found
                    self._folder.write(path, image, found) if self._folder else _print(path, found)
                    self.pictures, self.objects = self.pictures + 1, self.objects + len(found)
                except DiffdetError as error:
                    self._fail(error)

    def video(self, detector: "Detector", name: str, limit: int | None) -> None:
        from ..data.progress import progress
        from ..data.video import Video

        try:
            with Video(name) as video, self._folder.frames(video) if self._folder else nullcontext() as add:
                frames: Any = itertools.islice(video, limit)
                # A stream holds each result back until the next frame is on its way.
                pairs = (
                    ((f, detector(f, **self._options)) for f in frames)
                    if video.live
                    else detector.stream(frames, **self._options)
                )
                try:
                    for number, (frame, found) in enumerate(progress(pairs, name, limit or video.frames, "frame")):
                        add(frame, found) if add else _print(f"{name}#{number}", found)
                        self.pictures, self.objects = self.pictures + 1, self.objects + len(found)
                except KeyboardInterrupt:
                    if not video.live:  # a camera's run ends so, and what it saw is kept
                        raise
            if self._folder and not video.live:
                self._folder.finish_video(Path(name))
        except DiffdetError as error:
            self._fail(error)


def _open(args: Namespace) -> "Detector | Cluster":
    if not (args.workers or args.scheduler):
        return options.open_detector(args)
    require("running on Dask", "dask")
    from ..engine.cluster import Cluster

    return Cluster(args.workers or args.scheduler, args.model, args.backend, args.precision)


def run(args: Namespace) -> int:
    from ..data.labels.coco import Coco
    from ..data.outputs import ResultFolder, is_video, without_results
    from ..data.sources import CAMERA, IMAGES, VIDEOS, expand
    from ..engine.bundle import Bundle
    from ..engine.calibrated import Variant
    from ..engine.detector import Detector
    from ..engine.settings import Settings

    if args.format and not args.out:
        raise DiffdetError("--format chooses the files that --out gets; add --out DIR")
    kinds = sorted({kind for group in args.format or [_USUAL] for kind in group})
    cameras = [name for name in args.sources if name.startswith(CAMERA)]
    paths = expand([name for name in args.sources if name not in cameras], (*IMAGES, *VIDEOS))
    paths = without_results(paths, args.out) if args.out else paths
    moving = cameras or list(filter(is_video, paths))
    if moving and (set(kinds) - set(_USUAL) or args.workers or args.scheduler):
        raise DiffdetError(f"{moving[0]} is video, which takes only json and picture, and no Dask; run it by itself")
    bundle, chosen = Bundle.open(args.model), options.given(args, "score", *options.SAMPLING, *options.SCENES)
    settings, coco = Settings.of(bundle.manifest, chosen), args.coco_ids and Coco(args.coco_ids)  # type: ignore[arg-type]

    with _open(args) as detector:
        folder, waiting = None, paths
        if args.out:
            key = repr(
                (Variant(bundle, detector.precision).key, detector.backend, detector.precision, settings, args.frames)
            )
            folder = ResultFolder(args.out, paths, kinds, detector.classes, key, coco)
            if done := len(paths) - len(waiting := folder.unfinished()):
                log.info("%d of %d files were finished by an earlier run", done, len(paths))
        job, start = _Run(folder, chosen), time.monotonic()
        job.images(detector, [path for path in waiting if not is_video(path)])
        for name in [*(str(path) for path in waiting if is_video(path)), *cameras]:
            assert isinstance(detector, Detector)
            job.video(detector, name, args.frames)
        if folder:
            folder.finish()
        if job.pictures:
            rate = job.pictures / (time.monotonic() - start)
            failed = f"; {job.failures} failed" if job.failures else ""
            log.info("%d objects in %d images, %.3g a second (%s)%s", job.objects, job.pictures, rate, detector, failed)
    return 2 if job.failures else 0
