"""What the detector asks of a back end."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from .postprocess import suppress
from .sampling import Graphs, Job, Shape, sample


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

    def steps(self, job: Job) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """After each step, the boxes and scores (batch, pooled steps, n, ...) that would reach NMS."""
        graphs = self.graphs(job.shape)
        boxes, scores = [], []
        for step in sample(graphs, *map(graphs.put, job.inputs())):
            boxes.append(graphs.get(step.boxes))
            scores.append(graphs.get(step.scores))
            pooled = slice(-job.settings.pooled_steps, None)
            yield np.stack(boxes[pooled], 1), np.stack(scores[pooled], 1)

    def detect(self, job: Job) -> list[np.ndarray]:
        """Each image's rows after NMS; see `postprocess`."""
        (last,) = deque(self.steps(job), maxlen=1)
        return [suppress(boxes, scores, job.settings) for boxes, scores in zip(*last, strict=True)]
