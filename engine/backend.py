"""What the detector asks of a back end."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..data.results import Detections
from .postprocess import suppress_each, to_detections
from .sampling import Graphs, Job, Shape, denoise
from .settings import Settings

T = TypeVar("T")
Features: TypeAlias = Mapping[str, Any]


def _denoise(graphs: Graphs, features: Features, job: Job) -> Iterator[tuple[list[np.ndarray], list[np.ndarray]]]:
    """After each step, the boxes and the scores of all steps so far, on the host."""
    boxes, scores = [], []
    for step in denoise(graphs, features, graphs.put(job.noise), graphs.put(job.settings.coefficients)):
        boxes.append(graphs.get(step.boxes))
        scores.append(graphs.get(step.scores))
        yield boxes.copy(), scores.copy()


def _pool(boxes: list[np.ndarray], scores: list[np.ndarray], settings: Settings) -> list[np.ndarray]:
    pooled = slice(-settings.pooled_steps, None)
    return suppress_each(np.stack(boxes[pooled], 1), np.stack(scores[pooled], 1), settings)


class Backend(ABC):
    """Runs jobs. Apart from `close`, call it only inside `active()`, from one thread at a time."""

    precision = "fp32"
    device = "CPU"
    batch = 1
    """The number of images worth running together."""

    @abstractmethod
    def graphs(self, shape: Shape) -> Graphs:
        """The graphs, ready for inputs of this shape."""

    def active(self) -> AbstractContextManager[object]:
        """Make the back end's device current in this thread."""
        return nullcontext()

    def close(self) -> None:  # noqa: B027
        """Release device resources now."""

    def pixels(self, graphs: Graphs, job: Job) -> Any:
        """The backbone's image input."""
        return graphs.put(job.pixels())

    def _encode(self, graphs: Graphs, job: Job) -> Features:
        size = graphs.put(job.sizes)
        return {**graphs.backbone(self.pixels(graphs, job), size), "size": size}

    def steps(self, job: Job) -> Iterator[Callable[[], list[np.ndarray]]]:
        """After each step, what gives each image's rows so far. It runs on the host, and only if it is called."""
        graphs = self.graphs(job.shape)
        for boxes, scores in _denoise(graphs, self._encode(graphs, job), job):
            yield functools.partial(_pool, boxes, scores, job.settings)

    def sweep(self, image: np.ndarray, variants: Sequence[Settings]) -> list[Detections]:
        """One image under each variant. Neighbours that differ only after the steps share them."""
        widest = Job([image], max(variants, key=lambda settings: settings.boxes))
        graphs = {widest.shape: self.graphs(widest.shape)}
        features, results = self._encode(graphs[widest.shape], widest), []
        for _, (first, *others) in itertools.groupby(variants, lambda own: (own.steps, own.boxes, own.seed)):
            job = Job([image], first)
            graphs[job.shape] = graphs.get(job.shape) or self.graphs(job.shape)
            *_, (boxes, scores) = _denoise(graphs[job.shape], features, job)
            results += [to_detections(_pool(boxes, scores, own)[0], image, own) for own in (first, *others)]
        return results

    def detect(self, image: np.ndarray, settings: Settings) -> Detections:
        """In one image, taken whole."""
        return to_detections(self.start(Job([image], settings))()[0], image, settings)

    def start(self, job: Job) -> Callable[[], list[np.ndarray]]:
        """Begin a job. What it returns, called once, waits for each image's rows after NMS; see `postprocess`."""
        return deque(self.steps(job), maxlen=1).pop()

    def repeatable(self, work: Callable[[], T]) -> tuple[T, Callable[[], object]]:
        """The result of `work` on the graphs, and what does that work again and waits for it."""
        return work(), work

    def stages(self, job: Job) -> dict[str, Callable[[], object]]:
        """Each stage of a job by itself, for timing."""
        graphs = self.graphs(job.shape)
        image, size, noise, coefficients = map(
            graphs.put, (job.pixels(), job.sizes, job.noise, job.settings.coefficients)
        )
        features, encode = self.repeatable(functools.partial(graphs.backbone, image, size))
        stages, state, count = {"resize": job.pixels, "backbone": encode}, noise[0], job.settings.steps
        for i in range(count):
            inputs = {**features, "size": size}, state, noise[i + 1], coefficients[i], i == count - 1
            step, stages[f"step {i + 1}"] = self.repeatable(functools.partial(graphs.head, *inputs))
            state = step.next_state
        return {**stages, "NMS": Backend.start(self, job)}
