"""The public detector."""

import itertools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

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


def sampler_for(backend: Backend) -> Sampler:
    return CapturingSampler(backend, backend.cuda) if backend.cuda else Sampler(backend)


def only_variant(results: Iterable[tuple[Image, list[Detections] | DiffdetError]]) -> Iterator[Result]:
    for image, found in results:
        yield image, found if isinstance(found, DiffdetError) else found[0]


class Detector:
    """A model on one back end. Calls from several threads take turns. For their keywords, see `Options`.

    Args:
        model: a bundle's folder; by default the built-in model. A training run's folder, a .safetensors file
            or a `diffdet.models.base.Model`, which is copied, runs without an export on the back end "torch".
        backend: "tensorrt", "torch", "onnxruntime", "openvino" or "simulator"; by default the first that can run.
        precision: "fp32", "fp16", "bf16" or "int8"; by default the bundle's, else FP16 on a GPU and FP32 on a CPU.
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
        """What runs the model, for the checks and the benchmarks. It is closed when the detector is dropped."""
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
        """Release the model and its device memory."""
        self._sampler.close()

    def settings(self, **options: Unpack[Options]) -> Settings:
        """Check the options that every way of detecting takes, and fill in the bundle's defaults."""
        return Settings.of(self.bundle.manifest, options)

    def runner(self, settings: Settings, batch: int | None = None) -> TileRunner:
        """What takes images through their tiles to this detector."""
        if batch is None:
            batch = self.sampler.backend.batch
        check_whole("batch", batch, 1, MAX_BATCH)
        return TileRunner(self._start, [settings], batch)

    def _start(self, jobs: Sequence[Job]) -> Pending:
        (job,) = jobs
        return self.sampler.start(job)

    def _start_every_step(self, jobs: Sequence[Job]) -> Pending:
        return Finished([rows for (rows,) in self.sampler.steps(jobs[-1])])

    @overload
    def __call__(self, source: Source, **options: Unpack[Options]) -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, source: Sequence[Source], **options: Unpack[Options]) -> list[Detections]: ...

    def __call__(self, source: Any, **options: Unpack[Options]) -> Detections | list[Detections]:
        """Detect in a file, an array or a CUDA array; a list gives a list. Bad input raises `DiffdetError`."""
        if not isinstance(source, list | tuple):
            settings = self.settings(**options)
            (found,) = self.runner(settings).detect_one(load(source, settings.read_options))
            return found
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
        """Yield each image with its detections, in order, in constant memory.

        A source that fails yields an empty image and its error, and the rest go on. A very large file yields
        a `Scene`, which is read where it is sliced. `batch` images or tiles of one size run together; by default,
        as many as the back end was built for. After each tile, `advance` gets that tile's share of its image.
        """
        settings = self.settings(**options)
        return only_variant(self.runner(settings, batch).detect(read_ahead(sources, settings.read_options), advance))

    def steps(self, source: Source, **options: Unpack[Options]) -> Iterator[Detections]:
        """Yield the detections so far after every step. A step runs only when it is asked for.

        A scene or a crowd that is cut into tiles is the exception: all its steps run at once, since no tile's
        features are kept.
        """
        settings = self.settings(**options)
        image = load(source, settings.read_options)
        yielded = 0
        for found in steps_in_one_pass(self.sampler, image, settings):
            yield found
            yielded += 1
        if yielded < settings.steps:
            yield from TileRunner(self._start_every_step, [settings] * settings.steps).detect_one(image)[yielded:]

    def watch(
        self,
        video: "Video",
        *,
        deadline_ms: float | None = None,
        tracker: "Tracker | None" = None,
        frames: int | None = None,
        **options: Unpack[Options],
    ) -> Iterator[FrameResult]:
        """Yield the result of each frame of a video, or of its next `frames`. An error comes after the good frames.

        With `deadline_ms`, a frame takes only the steps that fit into that time, and one at least. A `tracker` gives
        the detections their `ids`.
        """
        settings = self.settings(**options)
        if settings.read_options != ReadOptions():
            raise DiffdetError("a video's frames are 8-bit RGB already; give bands, levels and encoding to Video")
        chosen = itertools.islice(video.timed(), frames)
        if deadline_ms is not None:
            results = videos.in_time(Deadline(self, settings, deadline_ms), chosen)
        elif video.live:
            results = videos.one_by_one(self.runner(settings), chosen)
        else:
            results = videos.overlapped(self.runner(settings), chosen, video.name)
        return results if tracker is None else videos.tracked(tracker, results)
