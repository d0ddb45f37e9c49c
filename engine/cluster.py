"""Spreads files, and the tiles of scenes, over the workers of a Dask cluster."""

import functools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from distributed import Client, Future, KilledWorker, LocalCluster, get_worker
from typing_extensions import Unpack

from ..data.images import open_image
from ..data.levels import ReadOptions
from ..data.results import Detections
from ..data.scenes import Scene
from ..data.sources import absolute
from ..errors import DiffdetError, first_line
from .bundle import open_model
from .cuda import driver
from .detector import Detector, Result, single_results
from .settings import Options, Settings
from .tiling import TileOrigin, TileResult, join_tiles, read_tiles

_TILES_PER_TASK, _TASKS_PER_WORKER = 8, 4
_TIMEOUT_SECONDS = 60  # to wait for the scheduler, and for the first worker
_OPEN_LOCK = threading.Lock()


class _ModelChoice(NamedTuple):
    """What a worker needs to open the same detector as every other worker."""

    path: Path | None
    graphs_hash: str
    backend: str | None
    precision: str | None
    gpus: tuple[str, ...]  # the devices that local workers divide among themselves


@functools.lru_cache(1)
def _open(model: _ModelChoice) -> Detector:
    if model.gpus:  # this must be set before the process first calls CUDA
        os.environ["CUDA_VISIBLE_DEVICES"] = model.gpus[int(get_worker().name) % len(model.gpus)]
    bundle = open_model(model.path)
    if bundle.manifest.graphs_hash != model.graphs_hash:
        raise DiffdetError("a worker has another model; install the same diffdet, and share the bundle's folder")
    return Detector(bundle, model.backend, model.precision)


def _detector(model: _ModelChoice) -> Detector:
    """Return this worker's one detector, which is opened by the first task that needs it."""
    with _OPEN_LOCK:
        return _open(model)


def _describe(model: _ModelChoice) -> tuple[str, str, str]:
    """Return the back end, the precision and the description of this worker's detector."""
    detector = _detector(model)
    return detector.backend, detector.precision, str(detector)


@functools.lru_cache(1)
def _scene(path: Path, read_options: ReadOptions, _run: str) -> Scene:
    """Open a scene and keep it between tasks, so that a worker decodes or measures it only once.

    `_run` is only part of the cache's key: a later run must read the file again, since it may have changed.
    """
    return open_image(path, read_options)


def _detect(
    model: _ModelChoice, run: str, path: Path, numbers: range, options: Options
) -> list[list[Detections] | DiffdetError]:
    """Return the detections of some tiles of one file, on a worker. A read error ends the list early."""
    detector = _detector(model)
    settings = detector.settings(**options)
    try:
        scene = _scene(path, settings.read_options, run)
    except DiffdetError as error:
        return [error]
    tiles = read_tiles(scene, [settings], numbers)
    return [result.detections for result in detector.runner(settings).run(tiles)]


class _Task(NamedTuple):
    """Some tiles of a scene that have been submitted to a worker."""

    scene: Scene
    numbers: range
    future: Future

    def results(self, settings: Settings) -> Iterator[TileResult]:
        """Wait for the worker, and yield one result for each tile."""
        try:
            results = self.future.result()
        except KilledWorker:
            results = [DiffdetError(f"{self.scene.path} ended several workers in turn; give them more memory")]
        tiling = settings.tiling(self.scene.shape)
        for index, number in enumerate(self.numbers):
            # A list that ended early has its error last, and that stands for the remaining tiles too.
            detections = results[min(index, len(results) - 1)]
            yield TileResult(TileOrigin(self.scene, tiling, last=number == len(tiling) - 1), detections)


def _visible_gpus() -> tuple[str, ...]:
    """Return this machine's GPUs as CUDA_VISIBLE_DEVICES names them."""
    gpu = driver.first_gpu()
    if not gpu:
        return ()
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return tuple(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return tuple(str(index) for index in range(gpu.device_count))


class Cluster:
    """Streams files as a `Detector` does. `workers` is a scheduler's address, or a number of local processes."""

    def __init__(self, workers: int | str, model: Path | None, backend: str | None, precision: str | None) -> None:
        self._manifest = open_model(model).manifest
        self.classes = self._manifest.classes
        with ExitStack() as stack:
            target = stack.enter_context(self._start(workers)) if isinstance(workers, int) else workers
            try:
                self._client = stack.enter_context(Client(target, timeout=_TIMEOUT_SECONDS, set_as_default=False))
                self._client.wait_for_workers(1, _TIMEOUT_SECONDS)
            except (OSError, ValueError) as error:
                raise DiffdetError(f"no Dask worker answers at {workers} ({first_line(error)}); start one") from error
            gpus = _visible_gpus() if isinstance(workers, int) else ()
            path = absolute(model) if model else None
            self._model = _ModelChoice(path, self._manifest.graphs_hash, backend, precision, gpus)
            # One worker settles the defaults, so that all compute alike.
            described = self._client.submit(_describe, self._model, pure=False)
            self.backend, self.precision, self._description = described.result()
            self._model = self._model._replace(backend=self.backend, precision=self.precision)
            self._stack = stack.pop_all()

    @staticmethod
    def _start(workers: int) -> LocalCluster:
        """Start local workers. A scheduler runs whatever it is sent, so this one needs TLS and is on loopback."""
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
        return f"{self._description}, on Dask"

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _tasks(self, paths: Iterable[Path], settings: Settings, options: Options) -> Iterator[_Task | TileResult]:
        """Submit each file's tiles, a few to a task, as the tasks are asked for. A bad file gives its failure."""
        for path in paths:
            try:
                scene = open_image(path, settings.read_options)
            except DiffdetError as error:
                yield TileResult.failure(error)
                continue
            tiles = range(len(settings.tiling(scene.shape)))
            for start in tiles[::_TILES_PER_TASK]:
                numbers = tiles[start : start + _TILES_PER_TASK]
                work = functools.partial(_detect, self._model, self._client.id, absolute(path), numbers, options)
                yield _Task(scene, numbers, self._client.submit(work, pure=False))

    def _submit_ahead(self, tasks: Iterator[_Task | TileResult]) -> Iterator[_Task | TileResult]:
        """Pass the tasks on in order, with just enough later ones submitted to keep every worker busy."""
        waiting: deque[_Task | TileResult] = deque()
        for task in tasks:
            waiting.append(task)
            while len(waiting) > _TASKS_PER_WORKER * max(1, len(self._client.nthreads())):
                yield waiting.popleft()
        yield from waiting

    def _results(self, paths: Iterable[Path], settings: Settings, options: Options) -> Iterator[TileResult]:
        for task in self._submit_ahead(self._tasks(paths, settings, options)):
            if isinstance(task, TileResult):
                yield task
            else:
                yield from task.results(settings)

    def stream(
        self, sources: Iterable[Path], advance: Callable[[float], object], **options: Unpack[Options]
    ) -> Iterator[Result]:
        """Yield each file's image and detections, in order, as `Detector.stream` does.

        Dask gives a lost worker's tasks to another worker. The noise is seeded, so the result is the same.
        """
        settings = Settings.of(self._manifest, options)
        return single_results(join_tiles(self._results(sources, settings, options), [settings], advance))
