"""Turns what callers pass as an image into pixels, and decodes files ahead while the model runs."""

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
_READER_THREADS = min(8, os.cpu_count() or 1)
_READ_AHEAD_PIXELS = 20_000_000  # a larger image is decoded only when it is about to run


def load(source: Source, read_options: ReadOptions) -> Pixels | GpuImage:
    """Return a source as 8-bit RGB: an array, a `GpuImage`, or for a large file a `Scene` that is read on demand."""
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
    """Return whether `sources` is a single image, whose rows would be mistaken for images if it were iterated."""
    if isinstance(sources, np.ndarray):
        return sources.ndim < 4 and sources.dtype.kind not in "OU"  # arrays of objects or strings hold images or paths
    if hasattr(sources, "__cuda_array_interface__"):
        return len(sources.__cuda_array_interface__["shape"]) < 4
    return isinstance(sources, str | os.PathLike | Scene)


def read_ahead(sources: Iterable[Source], read_options: ReadOptions) -> Iterator[Pixels | GpuImage | DiffdetError]:
    """Yield each source's image or error, in order. A few files are decoded in threads while the model runs."""
    if _is_one_image(sources):
        raise DiffdetError(
            "stream takes several images, not one; pass [image], or list(stack) for a stack of grey ones"
        )
    return _read_ahead(sources, read_options)


def _load_or_error(source: Source, read_options: ReadOptions) -> Pixels | GpuImage | DiffdetError:
    try:
        return load(source, read_options)
    except DiffdetError as error:
        return error


def _read_ahead(sources: Iterable[Source], read_options: ReadOptions) -> Iterator[Pixels | GpuImage | DiffdetError]:
    """Do the work of `read_ahead`, which is not a generator itself so that it refuses bad input at once."""
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        waiting: deque[Future[Pixels | GpuImage | DiffdetError]] = deque()
        for source in sources:
            if isinstance(source, str | os.PathLike):
                waiting.append(pool.submit(_load_or_error, source, read_options))
                if len(waiting) > _READER_THREADS:
                    yield waiting.popleft().result()
                continue
            while waiting:
                yield waiting.popleft().result()
            if isinstance(source, np.ndarray):
                source = source.copy()  # a camera may refill its buffer before this image has run
            yield _load_or_error(source, read_options)
        while waiting:
            yield waiting.popleft().result()
