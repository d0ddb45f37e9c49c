"""The work of `diffdet detect`: run a detector over files and cameras, and pass each result on to a sink."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from ..data.labels.coco import Coco
from ..data.levels import ReadOptions
from ..data.outputs import ResultFolder, lock_folder
from ..data.progress import progress
from ..data.recording import OpenRecording, camera_recording
from ..data.results import Detections, FrameResult
from ..data.scenes import Pixels
from ..data.sources import Sources, is_video
from ..data.totals import RunTotals, VideoTotals
from ..data.tracking import Tracker
from ..errors import DiffdetError, plural
from .bundle import Bundle, BundleAtPrecision
from .detector import Detector
from .settings import Options, Settings

if TYPE_CHECKING:
    from ..data.video import Video
    from .cluster import Cluster

log = logging.getLogger(__name__)
_READ_OPTIONS = tuple(option.name for option in fields(ReadOptions))


@dataclass(frozen=True)
class VideoOptions:
    """The options that apply only to video, as in `Video` and `Detector.watch`. None stands for the default."""

    frames: int | None = None
    stride: int | None = None
    reconnects: int | None = None
    deadline_ms: float | None = None
    track: bool = False


class ResultSink(Protocol):
    """Where results go, such as the terminal or a `ResultFolder`."""

    def write_image(self, source: Path, image: Pixels, detections: Detections) -> None:
        """Take the result of one image."""

    @property
    def open_recording(self) -> OpenRecording:
        """The function that is called at a video's first frame, to take the results of all its frames."""


class DetectionRun:
    """One run over images, video files and cameras, in that order. A source that fails does not stop the others.

    The options are checked here, so create the run before the detector, which is slow to open. `on_error` is called
    with the error of each source that fails, and `on_video_end` with the totals of each video that gave a frame.
    """

    def __init__(
        self,
        bundle: Bundle,
        sources: Sources,
        options: Options,
        video_options: VideoOptions,
        on_error: Callable[[DiffdetError], None],
        on_video_end: Callable[[VideoTotals], None],
    ) -> None:
        self._bundle, self._sources = bundle, sources
        self._options, self._video_options = options, video_options
        self._on_error, self._on_video_end = on_error, on_video_end
        self._settings = Settings.of(bundle.manifest, options)
        self._totals = RunTotals()

    def to_sink(self, detector: "Detector | Cluster", sink: ResultSink) -> RunTotals:
        """Pass every result to `sink`, and return the run's totals."""
        start = time.monotonic()
        self._detect_images(detector, self._sources.files, sink)
        for path in filter(is_video, self._sources.files):
            self._detect_video(detector, str(path), sink.open_recording)
        self._detect_cameras(detector, sink.open_recording)
        self._totals.seconds = time.monotonic() - start
        return self._totals

    def to_folder(
        self, detector: "Detector | Cluster", out: Path, formats: Sequence[str], coco: Coco | None = None
    ) -> RunTotals:
        """Write the results into `out`, skipping the files that an earlier run finished, and return the totals."""
        start, files = time.monotonic(), self._sources.files
        if files:
            with lock_folder(out) as journal:
                folder = ResultFolder(out, journal, files, formats, detector.classes, self._resume_key(detector), coco)
                start = time.monotonic()  # waiting for another run does not count
                self._fill_folder(detector, folder)
        # Cameras do not lock the folder, so several may record into it at once.
        self._detect_cameras(detector, partial(camera_recording, folder=out, formats=formats))
        self._totals.seconds = time.monotonic() - start
        return self._totals

    def _resume_key(self, detector: "Detector | Cluster") -> str:
        """Describe the model and every option that changes a result. A file is done again when this differs."""
        model = BundleAtPrecision(self._bundle, detector.precision).key, detector.backend, detector.precision
        video = self._video_options
        return repr((model, self._settings, video.frames, video.stride, video.deadline_ms, video.track))

    def _fill_folder(self, detector: "Detector | Cluster", folder: ResultFolder) -> None:
        unfinished, total = folder.unfinished(), len(self._sources.files)
        if len(unfinished) < total:
            log.info("skipping %d of %s, finished by an earlier run", total - len(unfinished), plural(total, "file"))
        self._detect_images(detector, unfinished, folder)
        for path in filter(is_video, unfinished):
            if self._detect_video(detector, str(path), folder.open_recording):
                folder.finish_video(path)
        folder.write_pooled_files()

    def _detect_images(self, detector: "Detector | Cluster", files: Sequence[Path], sink: ResultSink) -> None:
        """Detect in those of `files` that are not videos."""
        paths = [path for path in files if not is_video(path)]
        with progress(None, "detecting", len(paths)) as bar:
            results = detector.stream(paths, advance=bar.update, **self._options)
            for path, (image, result) in zip(paths, results, strict=True):
                if isinstance(result, DiffdetError):
                    self._fail(result)
                    continue
                try:
                    sink.write_image(path, cast(Pixels, image), result)  # a file is never a GPU image
                except DiffdetError as error:
                    self._fail(error)
                else:
                    self._totals.add_image(result)

    def _detect_cameras(self, detector: "Detector | Cluster", open_recording: OpenRecording) -> None:
        with suppress(KeyboardInterrupt):  # Ctrl-C is the normal end of a camera's run
            for camera in self._sources.cameras:
                self._detect_video(detector, camera, open_recording)

    def _detect_video(self, detector: "Detector | Cluster", source: str, open_recording: OpenRecording) -> bool:
        """Return whether the video ended without an error. The results of the frames before an error are kept."""
        assert isinstance(detector, Detector), "a cluster takes only images"
        earlier_failures = self._totals.failures
        try:
            with self._open_video(source) as video:
                self._detect_frames(detector, video, open_recording)
        except DiffdetError as error:
            self._fail(error)
        return self._totals.failures == earlier_failures

    def _open_video(self, source: str) -> "Video":
        from ..data.video import Video  # loading FFmpeg would slow every run without video

        keywords: dict[str, Any] = {name: self._options.get(name) for name in _READ_OPTIONS}
        keywords.update(stride=self._video_options.stride, reconnects=self._video_options.reconnects)
        return Video(source, **{name: value for name, value in keywords.items() if value is not None})

    def _detect_frames(self, detector: Detector, video: "Video", open_recording: OpenRecording) -> None:
        limit, deadline_ms = self._video_options.frames, self._video_options.deadline_ms
        tracker = Tracker() if self._video_options.track else None
        options = cast(Options, {name: value for name, value in self._options.items() if name not in _READ_OPTIONS})
        results = detector.watch(video, deadline_ms=deadline_ms, tracker=tracker, frames=limit, **options)
        totals = VideoTotals(video, deadline_ms, tracker)
        try:
            with ExitStack() as stack:
                add_frame = None
                for result in progress(self._until_error(results), video.name, limit or video.frames, "frame"):
                    if add_frame is None:  # a video that gives no frame gets no files
                        add_frame = stack.enter_context(open_recording(video))
                    add_frame(result)
                    totals.add(result)
                    self._totals.add_frame(result.detections)
        finally:  # also after Ctrl-C
            if totals.frames:
                self._on_video_end(totals)

    def _until_error(self, results: Iterator[FrameResult]) -> Iterator[FrameResult]:
        """Report an error and stop, without raising, so that the files of the frames before it are finished."""
        try:
            yield from results
        except DiffdetError as error:
            self._fail(error)

    def _fail(self, error: DiffdetError) -> None:
        self._on_error(error)
        self._totals.failures += 1
