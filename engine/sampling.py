"""DDIM sampling: encode an image once, refine its boxes step by step, and suppress the duplicates."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ..data.images import resize
from ..errors import DiffdetError
from . import forking
from .backends.interface import Backend, Features, Graphs, Shape, Step, Tensor
from .postprocess import suppress
from .settings import Settings

Head: TypeAlias = Callable[[Features, Tensor, Tensor, Tensor, bool], Step]


def denoise(head: Head, features: Features, noise: Tensor, coefficients: Tensor) -> Iterator[Step]:
    """The sampling loop of every back end. Nothing here waits for a device, so a GPU can capture it.

    noise (steps + 1, batch, n, ...), coefficients (steps, 4).
    """
    state = noise[0]
    steps = coefficients.shape[0]
    for index in range(steps):
        step = head(features, state, noise[index + 1], coefficients[index], index == steps - 1)
        state = step.next_state
        yield step


@dataclass(frozen=True)
class Job:
    """RGB images that share one canvas, and how to sample them."""

    images: Sequence[Any]  # all arrays, or all GpuImages
    settings: Settings

    @property
    def shape(self) -> Shape:
        return Shape(len(self.images), *self.settings.manifest.resize.canvas(self.images[0].shape), self.settings.boxes)

    @property
    def sizes(self) -> np.ndarray:
        """(batch, 2): each image's height and width after resizing."""
        return np.array([self.settings.manifest.resize.extent(image.shape) for image in self.images], np.float32)

    def pixels(self, into: np.ndarray | None = None) -> np.ndarray:
        """(batch, H, W, 3). The padding is left as it is, since the backbone masks it."""
        if not isinstance(self.images[0], np.ndarray):
            raise DiffdetError("GPU images need a GPU back end with diffdet's kernels; see 'diffdet doctor'")
        into = np.zeros((*self.shape[:3], 3), np.uint8) if into is None else into
        for canvas, image in zip(into, self.images, strict=True):
            resized = resize(image, self.settings.manifest.resize)
            canvas[: resized.shape[0], : resized.shape[1]] = resized
        return into


class Pending(Protocol):
    def wait(self) -> list[np.ndarray]:
        """Each image's rows after NMS, as `postprocess` describes them. Call it once."""


class Finished(NamedTuple):
    """A `Pending` whose work is done already."""

    rows: list[np.ndarray]

    def wait(self) -> list[np.ndarray]:
        return self.rows


class Run(Protocol):
    """One job, stage by stage, in this order. Call each stage inside its sampler's `turn()`."""

    def load(self) -> None:
        """Resize the images onto the back end's canvases."""

    def encode(self) -> None:
        """Run the backbone."""

    def begin(self, settings: Settings) -> None:
        """Start from noise, with no more boxes than the job's. After `suppress`, the run may begin again."""

    def step(self) -> None:
        """Take one DDIM step."""

    def suppress(self, settings: Settings) -> list[np.ndarray]:
        """Each image's rows from the steps so far. `settings` may pool fewer steps than those given to `begin`."""

    def wait(self) -> None:
        """Wait for the stages so far, as timing them needs."""


class HostRun:
    """A `Run` that calls the graphs one by one, and resizes and suppresses on the host."""

    def __init__(self, job: Job, graphs: Graphs) -> None:
        self._job, self._graphs = job, graphs

    def load(self) -> None:
        self._image, self._size = self._graphs.put(self._job.pixels()), self._graphs.put(self._job.sizes)

    def encode(self) -> None:
        self._features = {**self._graphs.backbone(self._image, self._size), "size": self._size}

    def begin(self, settings: Settings) -> None:
        noise = self._graphs.put(np.repeat(settings.noise[:, None], len(self._job.images), 1))
        self._steps = denoise(self._graphs.head, self._features, noise, self._graphs.put(settings.coefficients))
        self._boxes: list[np.ndarray] = []
        self._scores: list[np.ndarray] = []

    def step(self) -> None:
        step = next(self._steps)
        self._boxes.append(self._graphs.get(step.boxes))
        self._scores.append(self._graphs.get(step.scores))

    def suppress(self, settings: Settings) -> list[np.ndarray]:
        boxes = np.stack(self._boxes[-settings.pooled_steps :], 1)
        scores = np.stack(self._scores[-settings.pooled_steps :], 1)
        return [suppress(*image, settings) for image in zip(boxes, scores, strict=True)]

    def wait(self) -> None:
        self._graphs.get(self._size)


class Sampler:
    """Runs jobs on a back end, for one thread at a time. `cuda.sampler` does the same with captured frames."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._lock, self._closed, self._process = threading.RLock(), False, os.getpid()
        forking.guard(self, self._lock)

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the one that opened it, and so has none of its threads."""
        return self._process != os.getpid() and not self._closed

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Wait for other threads, and make the back end's device current."""
        if self.is_inherited:
            raise DiffdetError("this work was begun before the process was forked; call the detector again")
        with self._lock:
            if self._closed:
                raise DiffdetError("this detector is closed; open a new one")
            with self.backend.active():
                yield

    def close(self) -> None:
        if self._process != os.getpid():
            self._closed = True
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self._release()

    def _release(self) -> None:
        self.backend.close()

    def open(self, job: Job) -> Run:
        """Call it inside `turn()`."""
        return HostRun(job, self.backend.graphs(job.shape))

    def encoded(self, job: Job) -> Run:
        """A run whose backbone has been enqueued. Call it inside `turn()`."""
        run = self.open(job)
        run.load()
        run.encode()
        return run

    def start(self, job: Job) -> Pending:
        """Begin a whole job: the backbone, every step and NMS."""
        with self.turn():
            run = self.encoded(job)
            run.begin(job.settings)
            for _ in range(job.settings.steps):
                run.step()
            return Finished(run.suppress(job.settings))

    def steps(self, job: Job) -> Iterator[list[np.ndarray]]:
        """Yield each image's rows after every step. A step runs only when it is asked for."""
        with self.turn():
            run = self.encoded(job)
            run.begin(job.settings)
        for _ in range(job.settings.steps):
            with self.turn():
                run.step()
                rows = run.suppress(job.settings)
            yield rows
