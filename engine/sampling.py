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
"""One DDIM step, with the arguments of `Graphs.head`."""


def denoise(head: Head, features: Features, noise: Tensor, coefficients: Tensor) -> Iterator[Step]:
    """Yield the head's outputs at each DDIM step. This is the sampling loop of every back end.

    `noise` is (steps + 1, batch, n, ...) and `coefficients` is (steps, 4). Nothing here waits for a device, so a GPU
    can capture the loop as a CUDA graph.
    """
    state = noise[0]
    steps = coefficients.shape[0]
    for index in range(steps):
        step = head(features, state, noise[index + 1], coefficients[index], index == steps - 1)
        state = step.next_state
        yield step


@dataclass(frozen=True)
class Job:
    """One batch for the model: RGB images that share a canvas, and the settings to sample them with.

    The canvas is the backbone's input: the size of an image after it has been resized and padded.
    """

    images: Sequence[Any]  # either all NumPy arrays or all `GpuImage`s
    settings: Settings

    @property
    def shape(self) -> Shape:
        height, width = self.settings.manifest.resize.canvas(self.images[0].shape)
        return Shape(len(self.images), height, width, self.settings.boxes)

    @property
    def sizes(self) -> np.ndarray:
        """Each image's height and width after resizing and before padding, shaped (batch, 2)."""
        return np.array([self.settings.manifest.resize.extent(image.shape) for image in self.images], np.float32)

    def pixels(self, into: np.ndarray | None = None) -> np.ndarray:
        """Resize the images onto their canvases, (batch, H, W, 3) uint8, which are new unless `into` is given.

        The padding in `into` is left as it is, since the backbone masks it.
        """
        if not isinstance(self.images[0], np.ndarray):
            raise DiffdetError("GPU images need a GPU back end with diffdet's kernels; see 'diffdet doctor'")
        if into is None:
            shape = self.shape
            into = np.zeros((shape.batch, shape.height, shape.width, 3), np.uint8)
        for canvas, image in zip(into, self.images, strict=True):
            resized = resize(image, self.settings.manifest.resize)
            canvas[: resized.shape[0], : resized.shape[1]] = resized
        return into


class Pending(Protocol):
    """A job that has been started, and may still be running on a device."""

    def wait(self) -> list[np.ndarray]:
        """Wait for the job and return each image's rows after NMS (see `postprocess`). Call it only once."""


class Finished(NamedTuple):
    """A `Pending` whose work is done already."""

    rows: list[np.ndarray]

    def wait(self) -> list[np.ndarray]:
        return self.rows


class Run(Protocol):
    """One job, taken through its stages in the order below. Call each stage inside the sampler's `exclusive()`."""

    def load(self) -> None:
        """Resize the images onto the back end's canvases."""

    def encode(self) -> None:
        """Run the backbone."""

    def begin(self, settings: Settings) -> None:
        """Start from noise, with no more boxes than the job's. After `suppress`, the run may begin again."""

    def step(self) -> None:
        """Take one DDIM step."""

    def suppress(self, settings: Settings) -> list[np.ndarray]:
        """Return each image's rows after NMS on the steps so far. `settings` may pool fewer than `begin`'s."""

    def wait(self) -> None:
        """Wait until the device has finished the stages so far, so that they can be timed."""


class HostRun:
    """A `Run` that calls the graphs one by one, and resizes and suppresses on the host."""

    def __init__(self, job: Job, graphs: Graphs) -> None:
        self._job, self._graphs = job, graphs

    def load(self) -> None:
        self._image = self._graphs.put(self._job.pixels())
        self._size = self._graphs.put(self._job.sizes)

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
        return [suppress(boxes[image], scores[image], settings) for image in range(len(boxes))]

    def wait(self) -> None:
        self._graphs.get(self._size)


class Sampler:
    """Runs jobs on a back end, for one thread at a time. `cuda.sampler` has a subclass that replays CUDA graphs."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._lock = threading.RLock()
        self._closed = False
        self._pid = os.getpid()
        forking.guard(self, self._lock)

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the one that opened the sampler, and so lacks its threads."""
        return self._pid != os.getpid() and not self._closed

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Hold the sampler's lock, so that no other thread uses it, and make the back end's device current."""
        if self.is_inherited:
            raise DiffdetError("this work was begun before the process was forked; call the detector again")
        with self._lock:
            if self._closed:
                raise DiffdetError("this detector is closed; open a new one")
            with self.backend.active():
                yield

    def close(self) -> None:
        """Release the back end. A forked child only marks it closed, since freeing it there could hang."""
        if self._pid != os.getpid():
            self._closed = True
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self._release()

    def _release(self) -> None:
        self.backend.close()

    def open(self, job: Job) -> Run:
        """Return a run of the job, with no stage done yet. Call it inside `exclusive()`."""
        return HostRun(job, self.backend.graphs(job.shape))

    def encoded(self, job: Job) -> Run:
        """Return a run whose images are loaded and whose backbone is enqueued. Call it inside `exclusive()`."""
        run = self.open(job)
        run.load()
        run.encode()
        return run

    def start(self, job: Job) -> Pending:
        """Start a whole job: the backbone, every step and NMS. This class also finishes it before returning."""
        with self.exclusive():
            run = self.encoded(job)
            run.begin(job.settings)
            for _ in range(job.settings.steps):
                run.step()
            return Finished(run.suppress(job.settings))

    def steps(self, job: Job) -> Iterator[list[np.ndarray]]:
        """Yield each image's rows after every step. A step runs only when the caller asks for its result."""
        with self.exclusive():
            run = self.encoded(job)
            run.begin(job.settings)
        for _ in range(job.settings.steps):
            with self.exclusive():
                run.step()
                rows = run.suppress(job.settings)
            yield rows
