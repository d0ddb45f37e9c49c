"""From what callers pass to images, which are decoded ahead of their turn."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ..data.addresses import is_address, public_name
from ..data.images import as_rgb, open_image, read_whole
from ..data.levels import ReadOptions
from ..data.scenes import Pixels, Scene
from ..errors import DiffdetError
from .cuda.images import CudaArray, GpuImage

Source: TypeAlias = str | os.PathLike[str] | np.ndarray | Scene | CudaArray
_READERS = min(8, os.cpu_count() or 1)
_READ_AHEAD_PIXELS = 20_000_000  # a larger image is decoded only when its turn comes


def load(source: Source, read_options: ReadOptions) -> Pixels | GpuImage:
    if isinstance(source, np.ndarray):
        return as_rgb(source, read_options)
    if isinstance(source, str) and is_address(source):
        raise DiffdetError(f"{public_name(source)} is an address, not an image; open a stream with Video")
    if isinstance(source, str | os.PathLike):
        scene = open_image(Path(source), read_options)
        return read_whole(scene) if scene.shape[0] * scene.shape[1] <= _READ_AHEAD_PIXELS else scene
    if isinstance(source, Scene):
        return source
    if hasattr(source, "__cuda_array_interface__"):
        return GpuImage.of(source, read_options)
    raise DiffdetError(f"an image must be a path, a NumPy array or a CUDA array, not {type(source).__name__}")


def _is_one_image(sources: object) -> bool:
    """An array of four axes is a run of images. With fewer, its rows would each be taken for one."""
    if isinstance(sources, np.ndarray):
        return sources.ndim < 4 and sources.dtype.kind not in "OU"  # those hold images or paths
    if hasattr(sources, "__cuda_array_interface__"):
        return len(sources.__cuda_array_interface__["shape"]) < 4
    return isinstance(sources, str | os.PathLike | Scene)


def read_ahead(sources: Iterable[Source], read_options: ReadOptions) -> Iterator[Pixels | GpuImage | DiffdetError]:
    """Each source's image or error, in order. A few files are decoded in threads while the model runs."""
    if _is_one_image(sources):
        raise DiffdetError(
            "stream takes several images, not one; pass [image], or list(stack) for a stack of grey ones"
        )
    return _read_ahead(sources, read_options)


def _read_ahead(sources: Iterable[Source], read_options: ReadOptions) -> Iterator[Pixels | GpuImage | DiffdetError]:
    def attempt(source: Source) -> Pixels | GpuImage | DiffdetError:
        try:
            return load(source, read_options)
        except DiffdetError as error:
            return error

    with ThreadPoolExecutor(_READERS) as pool:
        waiting: deque[Future[Pixels | GpuImage | DiffdetError]] = deque()
        for source in sources:
            if isinstance(source, str | os.PathLike):
                waiting.append(pool.submit(attempt, source))
                if len(waiting) > _READERS:
                    yield waiting.popleft().result()
                continue
            while waiting:
                yield waiting.popleft().result()
            yield attempt(source.copy() if isinstance(source, np.ndarray) else source)  # a camera may refill its buffer
        while waiting:
            yield waiting.popleft().result()
