"""From what callers pass to batches of tiles, and from the tiles' detections back to each image's."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..data.images import as_rgb, is_blank, open_image
from ..data.levels import Reading
from ..data.results import Detections
from ..data.scenes import Pixels, Scene
from ..errors import DiffdetError
from ..geometry.tiles import Tiling
from .gpu_images import CudaArray, GpuImage
from .settings import Settings

Source: TypeAlias = str | os.PathLike[str] | np.ndarray | Scene | CudaArray
NO_IMAGE = np.empty((0, 0, 3), np.uint8)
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


class Tile(NamedTuple):
    image: Any  # the whole image
    tiling: Tiling
    pixels: Any  # an array or a GpuImage; or the DiffdetError that ends the image
    last: bool
    blank: bool = False  # a scene's tile of one colour, as where it has no data, is not given to the model

    @property
    def ends_batch(self) -> bool:
        """A GPU image is read where it lies, so it must be done with before its owner makes the next."""
        return self.last and isinstance(self.pixels, GpuImage | DiffdetError)


def cut(image: Pixels | GpuImage | DiffdetError, settings: Settings) -> Iterator[Tile]:
    """An image's tiles, each read when it is asked for. Most images are one tile."""
    try:
        if isinstance(image, DiffdetError):
            raise image
        tiling = settings.tiling(image.shape)
        if len(tiling) == 1:
            yield Tile(image, tiling, np.asarray(image) if isinstance(image, Scene) else image, True)
            return
        for number, window in enumerate(tiling.windows(), 1):
            pixels = image[window]
            yield Tile(
                image, tiling, pixels, number == len(tiling), isinstance(pixels, np.ndarray) and is_blank(pixels)
            )
    except DiffdetError as error:
        yield Tile(NO_IMAGE, Tiling(1, 1, 1, 0), error, True)


def batches(tiles: Iterable[Tile], settings: Settings, limit: int) -> Iterator[list[Tile]]:
    """Runs of tiles of one kind and canvas, since more padding would change their detections."""

    def kind(tile: Tile) -> object:
        if isinstance(tile.pixels, DiffdetError):
            return None
        return isinstance(tile.pixels, GpuImage), tile.blank, settings.manifest.resize.canvas(tile.pixels.shape)

    batch: list[Tile] = []
    for tile in tiles:
        if batch and kind(tile) != kind(batch[0]):
            yield batch
            batch = []
        if len(batch := [*batch, tile]) == limit or tile.ends_batch:
            yield batch
            batch = []
    if batch:
        yield batch


def join(parts: Sequence[Detections], tiling: Tiling, settings: Settings) -> Detections:
    """An image's detections, from those of each of its tiles."""
    if len(parts) == 1:
        return parts[0]
    boxes, scores, labels = (
        np.concatenate([getattr(p, name) for p in parts]) for name in ("boxes", "scores", "labels")
    )
    tiles = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    # Looks from two tiles differ more than two boxes in one, so a lenient model's threshold is not kept.
    best, whole = tiling.merge(boxes, scores, labels, tiles, min(settings.manifest.nms, 0.5))
    return Detections(whole.astype(np.float32), scores[best], labels[best], settings.manifest.classes)
