"""The public detector."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from ..data.results import Detections
from ..errors import DiffdetError
from .backend import Backend
from .bundle import Bundle
from .postprocess import to_detections
from .sampling import MAX_BATCH, Job, Settings
from .selection import best_backend, open_backend
from .sources import Source, batches, load, read_ahead

log = logging.getLogger(__name__)
Result: TypeAlias = tuple[np.ndarray, Detections | DiffdetError]


class Detector:
    """A bundle on one back end. Calls from several threads take turns.

    Args:
        model: a bundle's folder; by default the built-in model, for radar and thermal imagery.
        backend: "tensorrt", "torch" or "onnxruntime"; by default the best one present.
        precision: "fp32" or "fp16"; by default FP16 on a GPU and FP32 on a CPU.
    """

    def __init__(
        self, model: str | Path | None = None, backend: str | None = None, precision: str | None = None
    ) -> None:
        bundle = Bundle.open(model)
        self._manifest = bundle.manifest
        self.backend = backend or best_backend()
        opened = open_backend(bundle, self.backend, precision)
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

    def settings(
        self,
        *,
        steps: int | None = None,
        boxes: int | None = None,
        seed: int = 0,
        score: float = 0.3,
        ensemble: str = "all",
        noise: ArrayLike | None = None,
    ) -> Settings:
        """Check the options that every way of detecting takes, and fill in the bundle's defaults.

        Args:
            steps: DDIM steps.
            boxes: noisy boxes per image.
            seed: of the noise, which is the same for every image.
            score: the lowest score returned; 0 gives all that survives NMS.
            ensemble: "all" pools every step before NMS; "last" takes the last step alone.
            noise: a standard-normal first draw to use instead of the seed's, shaped (boxes, ...).
        """
        key = repr((steps, boxes, seed, score, ensemble))
        if noise is None and (latest := self._latest) and latest[0] == key:
            return latest[1]  # the same object, so its noise is neither drawn nor uploaded again
        first = None if noise is None else np.array(noise, np.float32, ndmin=1)
        if boxes is None:
            boxes = self._manifest.boxes if first is None else len(first)
        steps = self._manifest.steps if steps is None else steps
        settings = Settings(self._manifest, steps, boxes, seed, score, ensemble, first)
        if noise is None:
            self._latest = key, settings
        return settings

    def _start(self, images: Sequence[np.ndarray], settings: Settings) -> Callable[[], list[Result]]:
        with self._turn() as backend:
            wait = backend.start(Job(images, settings))

        def finish() -> list[Result]:
            with self._turn():
                results = wait()
            return [(image, to_detections(rows, image, settings)) for image, rows in zip(images, results, strict=True)]

        return finish

    @overload
    def __call__(self, source: Source, **options: Any) -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, source: Sequence[Source], **options: Any) -> list[Detections]: ...

    def __call__(self, source: Source | Sequence[Source], **options: Any) -> Detections | list[Detections]:
        """Detect in a file or an RGB array; a list gives a list. For the options, see `settings`."""
        if not isinstance(source, list | tuple):
            return self._start([load(source)], self.settings(**options))()[0][1]  # type: ignore[arg-type,return-value]
        results = []
        for _, found in self.stream(source, **options):
            if isinstance(found, DiffdetError):
                raise found
            results.append(found)
        return results

    def stream(self, sources: Iterable[Source], batch: int | None = None, **options: Any) -> Iterator[Result]:
        """Yield each image with its detections, in order, in constant memory.

        An unreadable source yields an empty image and its error, and the rest go on.
        `batch` images of one size run together; by default, as many as the back end was built for.
        """
        settings = self.settings(**options)
        with self._turn() as backend:
            limit = backend.batch if batch is None else batch
        if not 1 <= limit <= MAX_BATCH:
            raise DiffdetError(f"batch must be from 1 to {MAX_BATCH}, not {batch}")
        finish: Callable[[], list[Result]] = list
        for group in batches(read_ahead(sources), self._manifest.resize, limit):
            # The next batch is on its way to the device while the last one runs.
            previous = finish
            if isinstance(group, DiffdetError):
                finish = [(np.empty((0, 0, 3), np.uint8), group)].copy  # type: ignore[assignment]
            else:
                finish = self._start(group, settings)
            yield from previous()
        yield from finish()

    def steps(self, source: Source, **options: Any) -> Iterator[Detections]:
        """Yield the detections so far after every step. A step runs only when it is asked for."""
        image, settings = load(source), self.settings(**options)
        with self._turn() as backend:
            results = backend.steps(Job([image], settings))
        try:
            for _ in range(settings.steps):
                with self._turn():
                    rows = next(results)
                yield to_detections(rows()[0], image, settings)
        finally:
            with self._lock, backend.active():
                del results  # frees its device memory while the device is current

    @contextmanager
    def stages(self, source: Source, **options: Any) -> Iterator[dict[str, Callable[[], object]]]:
        """For timing: a call for each stage of detecting in `source`, which does it and waits for it."""
        with self._turn() as backend:
            stages = backend.stages(Job([load(source)], self.settings(**options)))
            try:
                yield stages
            finally:
                stages.clear()  # frees their device memory while the device is current
