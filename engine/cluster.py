"""Spreads files, and the tiles of scenes, over the workers of a Dask cluster."""

import functools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Client, Future, KilledWorker, LocalCluster, get_worker

from ..data.images import open_image
from ..data.levels import ReadOptions
from ..data.results import Detections
from ..data.scenes import Scene
from ..data.sources import absolute
from ..errors import DiffdetError, first_line
from .bundle import open_model
from .cuda import driver
from .detector import Detector, Result, only_variant
from .settings import Options, Settings
from .tiling import Outcome, Place, join_tiles, read_tiles

_TILES_PER_TASK, _TASKS_PER_WORKER = 8, 4
_PATIENCE = 60  # seconds, for the scheduler and for the first worker
_OPENING = threading.Lock()


class _Model(NamedTuple):
    path: Path | None
    graphs: str
    backend: str | None
    precision: str | None
    gpus: tuple[str, ...]  # for our own workers to share out


@functools.lru_cache(1)
def _open(model: _Model) -> Detector:
    if model.gpus:  # before this process first calls CUDA
        os.environ["CUDA_VISIBLE_DEVICES"] = model.gpus[int(get_worker().name) % len(model.gpus)]
    bundle = open_model(model.path)
    if bundle.manifest.graphs != model.graphs:
        raise DiffdetError("a worker has another model; install the same diffdet, and share the bundle's folder")
    return Detector(bundle, model.backend, model.precision)


def _detector(model: _Model) -> Detector:
    """This worker's one detector."""
    with _OPENING:
        return _open(model)


def _describe(model: _Model) -> tuple[str, str, str]:
    detector = _detector(model)
    return detector.backend, detector.precision, str(detector)


@functools.lru_cache(1)
def _scene(path: Path, read_options: ReadOptions, _run: str) -> Scene:
    """Kept between tasks, so that a worker decodes or measures a scene once."""
    return open_image(path, read_options)


def _detect(
    model: _Model, run: str, path: Path, numbers: range, options: Options
) -> list[list[Detections] | DiffdetError]:
    """What these tiles of one file found. A file that cannot be read further ends the list early, with its error."""
    detector = _detector(model)
    settings = detector.settings(**options)
    try:
        scene = _scene(path, settings.read_options, run)
    except DiffdetError as error:
        return [error]
    return [outcome.found for outcome in detector.runner(settings).run(read_tiles(scene, [settings], numbers))]


class _Task(NamedTuple):
    """Some tiles of a scene, which a worker is detecting in."""

    scene: Scene
    numbers: range
    future: Future

    def outcomes(self, settings: Settings) -> Iterator[Outcome]:
        try:
            results = self.future.result()
        except KilledWorker:
            results = [DiffdetError(f"{self.scene.path} ended several workers in turn; give them more memory")]
        tiling = settings.tiling(self.scene.shape)
        for index, number in enumerate(self.numbers):
            found = results[min(index, len(results) - 1)]
            yield Outcome(Place(self.scene, tiling, last=number == len(tiling) - 1), found)


def _gpus() -> tuple[str, ...]:
    if not (found := driver.first_gpu()):
        return ()
    return tuple(os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(found.visible)))).split(","))


class Cluster:
    """Streams files as a `Detector` does. `workers` is a scheduler's address, or a number of local processes."""

    def __init__(self, workers: int | str, model: Path | None, backend: str | None, precision: str | None) -> None:
        self._manifest = open_model(model).manifest
        self.classes = self._manifest.classes
        with ExitStack() as stack:
            target = stack.enter_context(self._start(workers)) if isinstance(workers, int) else workers
            try:
                self._client = stack.enter_context(Client(target, timeout=_PATIENCE, set_as_default=False))
                self._client.wait_for_workers(1, _PATIENCE)
            except (OSError, ValueError) as error:
                raise DiffdetError(f"no Dask worker answers at {workers} ({first_line(error)}); start one") from error
            gpus = _gpus() if isinstance(workers, int) else ()
            self._model = _Model(model and absolute(model), self._manifest.graphs, backend, precision, gpus)
            # One worker settles the defaults, so that all compute alike.
            self.backend, self.precision, self._about = self._client.submit(_describe, self._model, pure=False).result()
            self._model = self._model._replace(backend=self.backend, precision=self.precision)
            self._stack = stack.pop_all()

    @staticmethod
    def _start(workers: int) -> LocalCluster:
        """A scheduler runs whatever it is sent, so ours listens only here, and only to our own certificate."""
        threads = str(max(1, (os.cpu_count() or 1) // workers))
        return LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            security=True,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address=None,
            memory_limit=None,
            silence_logs=logging.CRITICAL,
            env={"OMP_NUM_THREADS": threads},
        )

    def __str__(self) -> str:
        return f"{self._about}, on Dask"

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _tasks(self, paths: Iterable[Path], settings: Settings, options: Options) -> Iterator[_Task | Outcome]:
        for path in paths:
            try:
                scene = open_image(path, settings.read_options)
            except DiffdetError as error:
                yield Outcome.failure(error)
                continue
            tiles = range(len(settings.tiling(scene.shape)))
            for start in tiles[::_TILES_PER_TASK]:
                numbers = tiles[start : start + _TILES_PER_TASK]
                work = functools.partial(_detect, self._model, self._client.id, absolute(path), numbers, options)
                yield _Task(scene, numbers, self._client.submit(work, pure=False))

    def _ahead(self, tasks: Iterator[_Task | Outcome]) -> Iterator[_Task | Outcome]:
        """Keep every worker busy, and no more submitted than that needs."""
        waiting: deque[_Task | Outcome] = deque()
        for task in tasks:
            waiting.append(task)
            while len(waiting) > _TASKS_PER_WORKER * max(1, len(self._client.nthreads())):
                yield waiting.popleft()
        yield from waiting

    def _outcomes(self, paths: Iterable[Path], settings: Settings, options: Options) -> Iterator[Outcome]:
        for task in self._ahead(self._tasks(paths, settings, options)):
            if isinstance(task, Outcome):
                yield task
            else:
                yield from task.outcomes(settings)

    def stream(self, sources: Iterable[Path], advance: Callable[[float], object], **options: Any) -> Iterator[Result]:
        """Dask gives a lost worker's tasks to another, and the noise is seeded, so the result is the same."""
        chosen = Options(**options)  # type: ignore[typeddict-item]
        settings = Settings.of(self._manifest, chosen)
        return only_variant(join_tiles(self._outcomes(sources, settings, chosen), [settings], advance))
