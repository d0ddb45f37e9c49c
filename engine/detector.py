"""The public detector."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, overload

import numpy as np
from typing_extensions import Unpack

from ..data.results import Detections
from ..data.scenes import Pixels
from ..errors import DiffdetError
from .backend import Backend
from .bundle import Bundle
from .postprocess import to_detections
from .sampling import MAX_BATCH, Graphs, Job, Shape
from .selection import best_backend, open_backend
from .settings import Options, Settings
from .sources import Source, Tile, batches, cut, join, load, read_ahead

log = logging.getLogger(__name__)
Result: TypeAlias = tuple[Pixels, Detections | DiffdetError]
_Done: TypeAlias = list[tuple[Tile, Detections | DiffdetError]]


def _unless_error(found: Any) -> Any:
    if isinstance(found, DiffdetError):
        raise found
    return found


class Detector:
    """A bundle on one back end. Calls from several threads take turns. For their keywords, see `Options`.

    Args:
        model: a bundle's folder; by default the built-in model, for radar and thermal imagery.
        backend: "tensorrt", "torch", "onnxruntime" or "simulator"; by default the best one present.
        precision: "fp32", "fp16" or "int8"; by default the bundle's, else FP16 on a GPU and FP32 on a CPU.
    """

    def __init__(
        self, model: str | Path | None = None, backend: str | None = None, precision: str | None = None
    ) -> None:
        bundle = Bundle.open(model)
        self._manifest = bundle.manifest
        self.backend = backend or best_backend()
        opened = open_backend(bundle, self.backend, precision or self._manifest.precisions.get(self.backend))
        self.precision, self.device = opened.precision, opened.device
        self.family, self.classes = self._manifest.family, self._manifest.classes
        self._backend: Backend | None = opened
        self._lock = threading.RLock()
        self._latest: tuple[str, Settings] | None = None
        log.debug("opened %s: %s", bundle.path, self)

    def __str__(self) -> str:
        return f"{self.family}, {self.backend}, {self.precision}, {self.device}"

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the model and its device memory."""
        with self._lock:
            backend, self._backend = self._backend, None
            if backend:
                backend.close()

    @contextmanager
    def _turn(self) -> Iterator[Backend]:
        with self._lock:
            if self._backend is None:
                raise DiffdetError("this detector is closed; open a new one")
            with self._backend.active():
                yield self._backend

    def settings(self, **options: Unpack[Options]) -> Settings:
        """Check the options that every way of detecting takes, and fill in the bundle's defaults."""
        if options.get("noise") is not None:
            return Settings.of(self._manifest, options)
        if not (latest := self._latest) or latest[0] != repr(options):
            latest = self._latest = repr(options), Settings.of(self._manifest, options)
        return latest[1]  # the same object, so its noise is neither drawn nor uploaded again

    def _start(self, tiles: list[Tile], settings: Settings) -> Callable[[], _Done]:
        if isinstance(error := tiles[0].pixels, DiffdetError):
            return lambda: [(tiles[0], error)]
        if tiles[0].blank:
            return lambda: [(tile, Detections.none(self.classes)) for tile in tiles]
        with self._turn() as backend:
            wait = backend.start(Job([tile.pixels for tile in tiles], settings))

        def finish() -> _Done:
            with self._turn():
                results = wait()
            return [(t, to_detections(rows, t.pixels, settings)) for t, rows in zip(tiles, results, strict=True)]

        return finish

    def _run(self, groups: Iterable[list[Tile]], settings: Settings) -> Iterator[_Done]:
        finish: Callable[[], _Done] = list
        for group in groups:
            # The next batch is on its way to the device while the last one runs.
            previous, finish = finish, self._start(group, settings)
            yield previous()
            if group[-1].ends_batch:
                yield finish()
                finish = list
        yield finish()

    def _results(
        self, images: Iterable[Any], settings: Settings, batch: int | None, advance: Callable[[float], object] | None
    ) -> Iterator[Result]:
        with self._turn() as backend:
            limit = backend.batch if batch is None else batch
        if not 1 <= limit <= MAX_BATCH:
            raise DiffdetError(f"batch must be from 1 to {MAX_BATCH}, not {batch}")
        parts: list[Any] = []
        for done in self._run(
            batches((t for image in images for t in cut(image, settings)), settings, limit), settings
        ):
            for tile, found in done:
                parts.append(found)
                if advance:
                    advance(1 / len(tile.tiling))
                if tile.last:
                    yield tile.image, found if isinstance(found, DiffdetError) else join(parts, tile.tiling, settings)
                    parts = []

    @overload
    def __call__(self, source: Source, **options: Unpack[Options]) -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, source: Sequence[Source], **options: Unpack[Options]) -> list[Detections]: ...

    def __call__(self, source: Any, **options: Unpack[Options]) -> Detections | list[Detections]:
        """Detect in a file, an array or a CUDA array; a list gives a list."""
        if isinstance(source, list | tuple):
            return [_unless_error(found) for _, found in self.stream(source, **options)]
        settings = self.settings(**options)
        ((_, found),) = self._results([load(source, settings.reading)], settings, None, None)
        return _unless_error(found)

    def stream(
        self,
        sources: Iterable[Source],
        batch: int | None = None,
        advance: Callable[[float], object] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[Result]:
        """Yield each image with its detections, in order, in constant memory.

        An unreadable source yields an empty image and its error, and the rest go on. A very large file yields
        a `Scene`, which is read where it is sliced. `batch` images or tiles of one size run together; by default,
        as many as the back end was built for. After each tile, `advance` gets that tile's share of its image.
        """
        settings = self.settings(**options)
        return self._results(read_ahead(sources, settings.reading), settings, batch, advance)

    def steps(self, source: Source, **options: Unpack[Options]) -> Iterator[Detections]:
        """Yield the detections so far after every step. A step runs only when it is asked for.

        A tiled scene is the exception: all its steps run at once, since no tile's features are kept.
        """
        settings = self.settings(**options)
        scene: list[list[Detections]] = []
        for tile in cut(load(source, settings.reading), settings):
            if len(tile.tiling) == 1:
                yield from self._steps(_unless_error(tile.pixels), settings)
                return
            nothing = [Detections.none(self.classes)] * settings.steps
            scene.append(nothing if tile.blank else list(self._steps(tile.pixels, settings)))
        yield from (join(parts, tile.tiling, settings) for parts in zip(*scene, strict=True))

    def _steps(self, pixels: np.ndarray, settings: Settings) -> Iterator[Detections]:
        with self._turn() as backend:
            results = backend.steps(Job([pixels], settings))
        try:
            for _ in range(settings.steps):
                with self._turn():
                    rows = next(results)
                yield to_detections(rows()[0], pixels, settings)
        finally:
            with self._lock, backend.active():
                del results  # frees its device memory while the device is current

    def sweep(self, source: Source, variants: Sequence[Settings]) -> list[Detections]:
        """The detections under each of several `settings`, from one run of the backbone. They tile as the first."""
        scene, nothing = [], [Detections.none(self.classes)] * len(variants)
        for tile in cut(load(source, variants[0].reading), variants[0]):
            with self._turn() as backend:
                scene.append(nothing if tile.blank else backend.sweep(_unless_error(tile.pixels), variants))
        return [join(parts, tile.tiling, s) for parts, s in zip(zip(*scene, strict=True), variants, strict=True)]

    @contextmanager
    def graphs(self, shape: Shape) -> Iterator[Graphs]:
        """For checking: the two graphs themselves."""
        with self._turn() as backend:
            yield backend.graphs(shape)

    @contextmanager
    def stages(self, source: Source, **options: Unpack[Options]) -> Iterator[dict[str, Callable[[], object]]]:
        """For timing: a call for each stage of detecting in the first tile, which does it and waits for it."""
        settings = self.settings(**options)
        pixels = _unless_error(next(cut(load(source, settings.reading), settings)).pixels)
        with self._turn() as backend:
            stages = backend.stages(Job([pixels], settings))
            try:
                yield stages
            finally:
                stages.clear()  # frees their device memory while the device is current
