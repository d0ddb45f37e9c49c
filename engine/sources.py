"""From what callers pass to batches of RGB images."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ..data.images import as_rgb, read_image
from ..errors import DiffdetError
from ..geometry.resize import Resize

Source: TypeAlias = str | os.PathLike[str] | np.ndarray
_READERS = min(8, os.cpu_count() or 1)


def load(source: Source) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return as_rgb(source)
    if isinstance(source, str | os.PathLike):
        return read_image(Path(source))
    raise DiffdetError(f"an image must be a path or a NumPy array, not {type(source).__name__}")


def read_ahead(sources: Iterable[Source]) -> Iterator[np.ndarray | DiffdetError]:
    """Decode a few files in threads while the model runs. Arrays are copied, as a camera may refill its buffer."""

    def result(item: Future[np.ndarray]) -> np.ndarray | DiffdetError:
        try:
            return item.result()
        except DiffdetError as error:
            return error

    with ThreadPoolExecutor(_READERS) as pool:
        waiting: deque[Future[np.ndarray]] = deque()
        for source in sources:
            waiting.append(pool.submit(load, source.copy() if isinstance(source, np.ndarray) else source))
            if len(waiting) > _READERS:
                yield result(waiting.popleft())
        while waiting:
            yield result(waiting.popleft())


def batches(
    images: Iterable[np.ndarray | DiffdetError], resize: Resize, limit: int
) -> Iterator[list[np.ndarray] | DiffdetError]:
    """Runs of images that share a canvas, since more padding would change their detections. Errors keep their place."""
    batch: list[np.ndarray] = []
    for image in images:
        if batch and (isinstance(image, DiffdetError) or resize.canvas(image.shape) != resize.canvas(batch[0].shape)):
            yield batch
            batch = []
        if isinstance(image, DiffdetError):
            yield image
        elif len(batch := [*batch, image]) == limit:
            yield batch
            batch = []
    if batch:
        yield batch
