"""From what callers pass to images, which are decoded ahead of their turn."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..data.images import as_rgb, open_image
from ..data.levels import Reading
from ..data.scenes import Pixels, Scene
from ..errors import DiffdetError
from .cuda.images import CudaArray, GpuImage

Source: TypeAlias = str | os.PathLike[str] | np.ndarray | Scene | CudaArray
_READERS = min(8, os.cpu_count() or 1)
_READ_AHEAD_PIXELS = 20_000_000  # a larger image is decoded only when its turn comes


def load(source: Source, reading: Reading) -> Pixels | GpuImage:
    if isinstance(source, np.ndarray):
        return as_rgb(source, reading)
    if isinstance(source, str | os.PathLike):
        scene = open_image(Path(source), reading)
        return np.asarray(scene) if scene.shape[0] * scene.shape[1] <= _READ_AHEAD_PIXELS else scene
    if isinstance(source, Scene):
        return source
    if hasattr(source, "__cuda_array_interface__"):
        return GpuImage.of(source, reading)
    raise DiffdetError(f"an image must be a path, a NumPy array or a CUDA array, not {type(source).__name__}")


def read_ahead(sources: Iterable[Source], reading: Reading) -> Iterator[Pixels | GpuImage | DiffdetError]:
    """Decode a few files in threads while the model runs. Arrays are copied, as a camera may refill its buffer."""

    def attempt(source: Source) -> Pixels | GpuImage | DiffdetError:
        try:
            return load(source, reading)
        except DiffdetError as error:
            return error

    with ThreadPoolExecutor(_READERS) as pool:
        waiting: deque[Future[Any]] = deque()
        for source in sources:
            if is_file := isinstance(source, str | os.PathLike):
                waiting.append(pool.submit(attempt, source))
            while len(waiting) > _READERS * is_file:
                yield waiting.popleft().result()
            if not is_file:
                yield attempt(source.copy() if isinstance(source, np.ndarray) else source)
        while waiting:
            yield waiting.popleft().result()
