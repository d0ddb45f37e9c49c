"""What the detector asks of a back end."""

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np

from .postprocess import suppress_each
from .sampling import Graphs, Job, Shape, sample

T = TypeVar("T")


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

    def steps(self, job: Job) -> Iterator[Callable[[], list[np.ndarray]]]:
        """After each step, what gives each image's rows so far. It runs on the host, and only if it is called."""

        def pool(boxes: list[np.ndarray], scores: list[np.ndarray]) -> list[np.ndarray]:
            return suppress_each(np.stack(boxes, 1), np.stack(scores, 1), job.settings)

        graphs = self.graphs(job.shape)
        boxes, scores = [], []
        for step in sample(graphs, *map(graphs.put, job.inputs())):
            boxes.append(graphs.get(step.boxes))
            scores.append(graphs.get(step.scores))
            pooled = slice(-job.settings.pooled_steps, None)
            yield functools.partial(pool, boxes[pooled], scores[pooled])

    def start(self, job: Job) -> Callable[[], list[np.ndarray]]:
        """Begin a job. What it returns, called once, waits for each image's rows after NMS; see `postprocess`."""
        return deque(self.steps(job), maxlen=1).pop()

    def repeatable(self, work: Callable[[], T]) -> tuple[T, Callable[[], object]]:
        """The result of `work` on the graphs, and what does that work again and waits for it."""
        return work(), work

    def stages(self, job: Job) -> dict[str, Callable[[], object]]:
        """Each stage of a job by itself, for timing."""
        graphs = self.graphs(job.shape)
        image, size, noise, coefficients = map(graphs.put, job.inputs())
        features, encode = self.repeatable(functools.partial(graphs.backbone, image, size))
        stages, state, count = {"resize": job.pixels, "backbone": encode}, noise[0], job.settings.steps
        for i in range(count):
            inputs = {**features, "size": size}, state, noise[i + 1], coefficients[i], i == count - 1
            step, stages[f"step {i + 1}"] = self.repeatable(functools.partial(graphs.head, *inputs))
            state = step.next_state
        return {**stages, "NMS": Backend.start(self, job)}
