"""Cuts an image into tiles, runs them in batches, and merges their detections. Every image goes this way.

Most images are one tile. An image may be sampled under several variants of its settings at once, as when every
step is read or a report sweeps them. So a tile and an image both have a list of detections, one for each variant.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ..data.images import is_blank
from ..data.results import Detections
from ..data.scenes import Pixels, Scene
from ..errors import DiffdetError
from ..geometry.tiles import Tiling, Window
from . import crowds
from .cuda.images import GpuImage
from .postprocess import cross_class_nms, to_detections
from .sampling import Job, Pending, Sampler
from .settings import Settings

Image: TypeAlias = Pixels | GpuImage
StartJobs: TypeAlias = Callable[[Sequence[Job]], Pending]
"""Starts one job for each variant, all on the same tiles. The rows are ordered by tile, and within it by variant."""

NO_IMAGE = np.empty((0, 0, 3), np.uint8)
"""Stands for an image that failed."""
MAX_BATCH = 64
_MAX_BATCH_ITEMS = 4 * MAX_BATCH  # with blank tiles, so that a long run of them does not hold a batch back


class TileOrigin(NamedTuple):
    """The image that a tile was cut from, how that image is tiled, and whether the tile is its last."""

    image: Image
    tiling: Tiling
    last: bool


class Tile(NamedTuple):
    """A part of an image that the model takes in one pass. `window` is where it lies in the image."""

    origin: TileOrigin
    window: Window
    pixels: np.ndarray | GpuImage

    @property
    def is_blank(self) -> bool:
        """Whether the tile is of one colour, as it is where a scene has no data."""
        return isinstance(self.pixels, np.ndarray) and is_blank(self.pixels)


class TileResult(NamedTuple):
    """A tile's detections under each variant, or the error that makes its whole image fail."""

    origin: TileOrigin
    detections: list[Detections] | DiffdetError

    @classmethod
    def failure(cls, error: DiffdetError) -> "TileResult":
        """Return the result that ends an image which cannot be read, or cannot be read further."""
        return cls(TileOrigin(NO_IMAGE, Tiling(1, 1, 1, 0), last=True), error)


def cut(image: Image, tiling: Tiling, numbers: Iterable[int] | None = None) -> Iterator[Tile]:
    """Yield an image's tiles, or only those with these `numbers`. Each tile is read when it is asked for."""
    windows = tiling.windows()
    if numbers is None:
        numbers = range(len(windows))
    for number in numbers:
        if len(windows) > 1:
            pixels = image[windows[number]]
        else:
            pixels = np.asarray(image) if isinstance(image, Scene) else image
        yield Tile(TileOrigin(image, tiling, last=number == len(windows) - 1), windows[number], pixels)


def representative_tile(image: Image, settings: Settings) -> Tile:
    """Return the non-blank tile nearest the middle in reading order. If all are blank, return the furthest."""
    tiling = settings.tiling(image.shape)
    from_the_middle = sorted(range(len(tiling)), key=lambda number: abs(number - len(tiling) // 2))
    for tile in cut(image, tiling, from_the_middle):
        if not tile.is_blank:
            break
    return tile


def steps_in_one_pass(sampler: Sampler, image: Image, settings: Settings) -> Iterator[Detections]:
    """Yield the detections after each step of an image that fits into one tile, as they are asked for.

    Yield nothing if the image needs several tiles, and stop early if it turns out to be crowded.
    """
    tiling = settings.tiling(image.shape)
    if len(tiling) > 1:
        return
    (tile,) = cut(image, tiling)
    for (rows,) in sampler.steps(Job([tile.pixels], settings.for_tile(image.shape))):
        if crowds.must_split(rows, image.shape, settings):
            return
        yield settings.filter_classes(to_detections(rows, image.shape, settings))


def read_tiles(
    image: Image | DiffdetError, variants: Sequence[Settings], numbers: Iterable[int] | None = None
) -> Iterator[Tile | TileResult]:
    """Yield an image's tiles in order. A blank tile or a read error needs no model, so it comes as a result."""
    if isinstance(image, DiffdetError):
        yield TileResult.failure(image)
        return
    settings = variants[0]
    try:
        for tile in cut(image, settings.tiling(image.shape), numbers):
            # A whole image always runs, since callers warm a detector up on zeros.
            if len(tile.origin.tiling) > 1 and tile.is_blank:
                yield TileResult(tile.origin, [Detections.none(settings.manifest.classes)] * len(variants))
            else:
                yield tile
    except DiffdetError as error:
        yield TileResult.failure(error)


@dataclass
class _Batch:
    """Tiles that run together. Results that needed no model stay between them, so that the order is kept."""

    items: list[Tile | TileResult]
    input_kind: tuple[bool, tuple[int, int]] | None = None  # whether the tiles are on a GPU, and their canvas
    pending: Pending | None = None
    finish_at_once: bool = False  # rather than after the next batch has been started

    @property
    def tiles(self) -> list[Tile]:
        return [item for item in self.items if isinstance(item, Tile)]


def _must_finish_at_once(item: Tile | TileResult) -> bool:
    """Return whether the batch with this item must be finished before another source is read.

    An error is reported at once. A GPU image is not copied, so it must be finished before its owner overwrites it.
    """
    if isinstance(item, TileResult) and isinstance(item.detections, DiffdetError):
        return True
    origin = item.origin
    return origin.last and isinstance(origin.image, GpuImage)


@dataclass(frozen=True)
class TileRunner:
    """Detects in images under each of the `variants`. The first variant decides how an image is tiled.

    Up to `batch` tiles with the same canvas run together.
    """

    start: StartJobs
    variants: Sequence[Settings]
    batch: int = 1

    def detect(
        self, images: Iterable[Image | DiffdetError], advance: Callable[[float], object] | None = None
    ) -> Iterator[tuple[Image, list[Detections] | DiffdetError]]:
        """Yield each image with its detections or its error, in order."""
        items = (item for image in images for item in read_tiles(image, self.variants))
        return join_tiles(self.run(items), self.variants, advance)

    def detect_one(self, image: Image) -> list[Detections]:
        """Return one image's detections under each variant, or raise its error."""
        [(_, result)] = self.detect([image])
        if isinstance(result, DiffdetError):
            raise result
        return result

    def run(self, items: Iterable[Tile | TileResult]) -> Iterator[TileResult]:
        """Yield each tile's result, in order. The next batch is uploaded while the device runs the current one."""
        running: _Batch | None = None
        for batch in self._batches(items):
            pixels = [tile.pixels for tile in batch.tiles]
            if pixels:
                jobs = [Job(pixels, settings.for_tile(pixels[0].shape)) for settings in self.variants]
                batch.pending = self.start(jobs)
            if running:
                yield from self._finish(running)
            running = batch
            if batch.finish_at_once:
                yield from self._finish(batch)
                running = None
        if running:
            yield from self._finish(running)

    def _batches(self, items: Iterable[Tile | TileResult]) -> Iterator[_Batch]:
        """Group consecutive tiles that have the same canvas, since more padding would change their detections."""
        batch = _Batch([])
        try:
            for item in items:
                if isinstance(item, Tile):
                    canvas = self.variants[0].manifest.resize.canvas(item.pixels.shape)
                    input_kind = isinstance(item.pixels, GpuImage), canvas
                    if batch.input_kind is not None and batch.input_kind != input_kind:
                        yield batch
                        batch = _Batch([])
                    batch.input_kind = input_kind
                batch.items.append(item)
                batch.finish_at_once = _must_finish_at_once(item)
                tile_count = len(batch.tiles)
                is_full = tile_count == self.batch or len(batch.items) >= _MAX_BATCH_ITEMS
                if batch.finish_at_once or is_full or tile_count == 0:
                    yield batch
                    batch = _Batch([])
        except Exception:
            # The caller's source failed, as a video that is cut short does. Finish what it gave before raising.
            yield replace(batch, finish_at_once=True)
            raise
        if batch.items:
            yield batch

    def _finish(self, batch: _Batch) -> Iterator[TileResult]:
        """Wait for a batch, and yield the result of each of its items."""
        all_rows = iter(batch.pending.wait() if batch.pending else [])
        for item in batch.items:
            if isinstance(item, TileResult):
                yield item
                continue
            rows = [next(all_rows) for _ in self.variants]
            try:
                result = TileResult(item.origin, self._detections(item, rows))
            except DiffdetError as error:
                result = TileResult(item.origin, error)
            yield result

    def _detections(self, tile: Tile, rows: list[np.ndarray]) -> list[Detections]:
        """Turn a tile's rows under each variant into detections. A crowded tile is run again in parts."""
        shape = tile.pixels.shape
        in_whole = [to_detections(rows[index], shape, settings) for index, settings in enumerate(self.variants)]
        if not crowds.must_split(rows[-1], shape, self.variants[-1]):
            return in_whole
        part_runner = replace(self, variants=[crowds.for_parts(shape, settings) for settings in self.variants])
        overlap = part_runner.variants[0].tiling(shape).overlap
        in_parts = part_runner.detect_one(tile.pixels)
        return [
            cross_class_nms(crowds.with_large_objects(parts, whole, overlap), settings)
            for parts, whole, settings in zip(in_parts, in_whole, self.variants, strict=True)
        ]


def join_tiles(
    results: Iterable[TileResult], variants: Sequence[Settings], advance: Callable[[float], object] | None = None
) -> Iterator[tuple[Image, list[Detections] | DiffdetError]]:
    """Yield each image with its merged detections under each variant, or `NO_IMAGE` with its first error.

    After each tile, `advance` is called with the fraction of its image that the tile stands for.
    """
    by_tile: list[list[Detections]] = []
    error: DiffdetError | None = None
    for origin, detections in results:
        if isinstance(detections, DiffdetError):
            error = error or detections
        else:
            by_tile.append(detections)
        if advance:
            advance(1 / len(origin.tiling))
        if not origin.last:
            continue
        if error:
            yield NO_IMAGE, error
        else:
            merged = [
                _merge([tile[index] for tile in by_tile], origin.tiling, settings)
                for index, settings in enumerate(variants)
            ]
            yield origin.image, merged
        by_tile, error = [], None


def _merge(parts: Sequence[Detections], tiling: Tiling, settings: Settings) -> Detections:
    """Merge the detections of each of an image's tiles into the image's."""
    if len(parts) == 1:
        return settings.filter_classes(parts[0])
    boxes = np.concatenate([part.boxes for part in parts])
    scores = np.concatenate([part.scores for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    tiles = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    # Two tiles' boxes for one object overlap less than duplicates within a tile, so merge at an IoU of 0.5 at most.
    best, merged_boxes = tiling.merge(boxes, scores, labels, tiles, min(settings.manifest.nms, 0.5))
    merged = Detections(merged_boxes.astype(np.float32), scores[best], labels[best], settings.manifest.classes)
    return settings.filter_classes(cross_class_nms(merged, settings))
