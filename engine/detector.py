"""`Detector`, the public way to run a model on images, scenes and videos."""

import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast, overload

from typing_extensions import Unpack

from ..data.levels import ReadOptions
from ..data.results import Detections, FrameResult
from ..errors import DiffdetError, check_whole
from . import video as videos
from .backends.interface import Backend
from .backends.selection import default_backend, open_backend
from .bundle import ModelSource, open_model
from .cuda.capture import outside_capture
from .cuda.sampler import CapturingSampler
from .deadline import Deadline
from .sampling import Finished, Job, Pending, Sampler
from .settings import Options, Settings
from .sources import Source, load, read_ahead
from .tiling import MAX_BATCH, Image, TileRunner, steps_in_one_pass

if TYPE_CHECKING:
    from ..data.tracking import Tracker
    from ..data.video import Video

log = logging.getLogger(__name__)
Result: TypeAlias = tuple[Image, Detections | DiffdetError]
"""An image with its detections, or an empty image with the error that it caused."""


def sampler_for(backend: Backend) -> Sampler:
    """Return a sampler that replays CUDA graphs if the back end can be captured, and a plain one if not."""
    return CapturingSampler(backend, backend.cuda) if backend.cuda else Sampler(backend)


def single_results(results: Iterable[tuple[Image, list[Detections] | DiffdetError]]) -> Iterator[Result]:
    """Unwrap the results of a `TileRunner` that has one variant of the settings, and so lists of one item."""
    for image, result in results:
        if isinstance(result, DiffdetError):
            yield image, result
        else:
            yield image, result[0]


class Detector:
    """A model that is loaded on one back end. Call it on an image to get the detections.

    Threads may share a detector: their calls run one at a time. Use it in a `with` block, or call `close`, to free
    its memory at once.

    Args:
        model: A bundle's folder; by default the built-in model. A training run's folder, a .safetensors file
            or a `diffdet.models.base.Model`, which is copied, runs without an export on the back end "torch".
        backend: "tensorrt", "torch", "onnxruntime", "openvino" or "simulator". The default is TensorRT if it can
            run, then PyTorch on a GPU, and otherwise ONNX Runtime.
        precision: "fp32", "fp16", "bf16" or "int8". The default is the one saved in the bundle, and otherwise
            FP16 on a GPU and FP32 on a CPU.

    Attributes:
        bundle: The model's files and manifest.
        family: The kind of model.
        classes: The names of the classes, in the order of their labels.
        backend: The name of the back end that runs.
        precision: The precision that runs.
        device: "CPU", or the GPU's name.

    Raises:
        DiffdetError: The model cannot be read, or this machine cannot run that back end or precision.
    """

    def __init__(self, model: ModelSource = None, backend: str | None = None, precision: str | None = None) -> None:
        self.bundle = open_model(model)
        manifest = self.bundle.manifest
        self.family, self.classes = manifest.family, manifest.classes
        self.backend = backend or default_backend(self.bundle)
        self._open(precision or manifest.precisions.get(self.backend))
        log.debug("opened %s: %s", self.bundle.path, self)

    def _open(self, precision: str | None) -> None:
        backend = open_backend(self.bundle, self.backend, precision)
        self.precision, self.device = backend.precision, backend.device
        self._sampler = sampler_for(backend)
        weakref.finalize(self, outside_capture, self._sampler.close)

    @property
    def sampler(self) -> Sampler:
        """The object that runs the model, for checks and benchmarks. A forked process gets a new one."""
        if self._sampler.is_inherited:
            if self.device != "CPU":
                raise DiffdetError("a forked process cannot use its parent's GPU; start processes with 'spawn'")
            self._open(self.precision)
        return self._sampler

    def __str__(self) -> str:
        kernel = ", fused kernel" if self._sampler.backend.fused else ""
        return f"{self.family}, {self.backend}, {self.precision}, {self.device}{kernel}"

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the model and its device memory. Later calls on this detector raise `DiffdetError`."""
        self._sampler.close()

    def settings(self, **options: Unpack[Options]) -> Settings:
        """Check the options, and return them with the bundle's defaults filled in."""
        return Settings.of(self.bundle.manifest, options)

    def runner(self, settings: Settings, batch: int | None = None) -> TileRunner:
        """Return a runner that cuts images into tiles and detects in `batch` tiles at a time."""
        if batch is None:
            batch = self.sampler.backend.batch
        check_whole("batch", batch, 1, MAX_BATCH)
        return TileRunner(self._start, [settings], batch)

    def _start(self, jobs: Sequence[Job]) -> Pending:
        (job,) = jobs
        return self.sampler.start(job)

    def _start_every_step(self, jobs: Sequence[Job]) -> Pending:
        """Run all steps of one tile, and return its rows after each step as if each were a variant."""
        return Finished([rows for (rows,) in self.sampler.steps(jobs[-1])])

    @overload
    def __call__(self, source: Source, **options: Unpack[Options]) -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, source: Sequence[Source], **options: Unpack[Options]) -> list[Detections]: ...

    def __call__(self, source: Source | Sequence[Source], **options: Unpack[Options]) -> Detections | list[Detections]:
        """Detect the objects in one image, or in each image of a list.

        Args:
            source: An image file's path, a NumPy array (height, width) or (height, width, bands) with colours in
                RGB order, a `Scene` or a CUDA array; or a list or tuple of these.
            **options: See `Options`.

        Returns:
            The detections, best first, in the image's pixels. A list of images gives a list of detections.

        Raises:
            DiffdetError: An image cannot be read, an option's value is invalid, or the model's output is not finite.
            TypeError: A keyword is not an option.
        """
        if not isinstance(source, list | tuple):
            settings = self.settings(**options)
            image = load(cast(Source, source), settings.read_options)
            return self.runner(settings).detect_one(image)[0]
        results = []
        for _, result in self.stream(source, **options):
            if isinstance(result, DiffdetError):
                raise result
            results.append(result)
        return results

    def stream(
        self,
        sources: Iterable[Source],
        batch: int | None = None,
        advance: Callable[[float], object] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[Result]:
        """Detect in any number of images, in order and in constant memory.

        Args:
            sources: The images, each as for a single call. A few files are decoded ahead while the model runs.
            batch: How many images or tiles of one size run together; by default as many as the back end was built for.
            advance: Called after each tile with the fraction of its image that the tile stands for, to show progress.
            **options: See `Options`.

        Returns:
            An iterator of (image, detections). A very large file's image is a `Scene`, which is read only where it
            is sliced. A source that fails gives an empty image and its `DiffdetError`, and the others go on.

        Raises:
            DiffdetError: An option's value is invalid, or `sources` is a single image.
        """
        settings = self.settings(**options)
        runner = self.runner(settings, batch)
        images = read_ahead(sources, settings.read_options)
        return single_results(runner.detect(images, advance))

    def steps(self, source: Source, **options: Unpack[Options]) -> Iterator[Detections]:
        """Yield the detections after each DDIM step. A step runs only when the caller asks for its result.

        A scene or a crowded image that is cut into tiles is the exception: all its steps run at once, since no
        tile's features are kept.

        Args:
            source: One image, as for a single call.
            **options: See `Options`.

        Yields:
            The detections so far. The last are those that a single call returns.

        Raises:
            DiffdetError: The image cannot be read, an option's value is invalid, or the model's output is not finite.
        """
        settings = self.settings(**options)
        image = load(source, settings.read_options)
        yielded = 0
        for detections in steps_in_one_pass(self.sampler, image, settings):
            yield detections
            yielded += 1
        if yielded < settings.steps:
            runner = TileRunner(self._start_every_step, [settings] * settings.steps)
            after_each_step = runner.detect_one(image)
            yield from after_each_step[yielded:]

    def watch(
        self,
        video: "Video",
        *,
        deadline_ms: float | None = None,
        tracker: "Tracker | None" = None,
        frames: int | None = None,
        **options: Unpack[Options],
    ) -> Iterator[FrameResult]:
        """Detect in each frame of a video file, a camera or a stream.

        Args:
            video: The open video.
            deadline_ms: The time that a frame may take. It gets only the steps that fit, and always at least one.
            tracker: Gives the detections their `ids`, which follow each object from frame to frame.
            frames: Stop after this many frames; by default, at the video's end.
            **options: See `Options`. Give `bands`, `levels` and `encoding` to `Video` instead.

        Returns:
            An iterator of each frame's result, in order.

        Raises:
            DiffdetError: An option's value is invalid. If the video breaks off, the iterator raises it after the
                good frames.
        """
        settings = self.settings(**options)
        if settings.read_options != ReadOptions():
            raise DiffdetError("a video's frames are 8-bit RGB already; give bands, levels and encoding to Video")
        timed_frames = itertools.islice(video.timed(), frames)
        if deadline_ms is not None:
            results = videos.within_deadline(Deadline(self, settings, deadline_ms), timed_frames)
        elif video.live:
            results = videos.one_by_one(self.runner(settings), timed_frames)
        else:
            results = videos.pipelined(self.runner(settings), timed_frames, video.name)
        return results if tracker is None else videos.tracked(tracker, results)
