"""The one road through an image: cut it into tiles, run them in batches, and join what each tile found.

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
from .postprocess import one_class_each, to_detections
from .sampling import Job, Pending, Sampler
from .settings import Settings

Image: TypeAlias = Pixels | GpuImage
Start: TypeAlias = Callable[[Sequence[Job]], Pending]
"""Begins one job for each variant, all on the same tiles. Its rows come tile by tile, and then variant by variant."""

NO_IMAGE = np.empty((0, 0, 3), np.uint8)
"""Stands for an image that failed."""
MAX_BATCH = 64


class Place(NamedTuple):
    """Where a tile belongs."""

    image: Image
    tiling: Tiling
    last: bool


class Tile(NamedTuple):
    place: Place
    window: Window
    pixels: np.ndarray | GpuImage

    @property
    def is_blank(self) -> bool:
        """Whether it is of one colour, as where a scene has no data."""
        return isinstance(self.pixels, np.ndarray) and is_blank(self.pixels)


class Outcome(NamedTuple):
    """What became of a tile: its detections under each variant, or the error that spoils its image."""

    place: Place
    found: list[Detections] | DiffdetError

    @classmethod
    def failure(cls, error: DiffdetError) -> "Outcome":
        """Ends an image that cannot be read, or read further."""
        return cls(Place(NO_IMAGE, Tiling(1, 1, 1, 0), last=True), error)


def cut(image: Image, tiling: Tiling, numbers: Iterable[int] | None = None) -> Iterator[Tile]:
    """An image's tiles, or those with these `numbers`. Each is read when it is asked for."""
    windows = tiling.windows()
    for number in range(len(windows)) if numbers is None else numbers:
        if len(windows) > 1:
            pixels = image[windows[number]]
        else:
            pixels = np.asarray(image) if isinstance(image, Scene) else image
        yield Tile(Place(image, tiling, last=number == len(windows) - 1), windows[number], pixels)


def representative_tile(image: Image, settings: Settings) -> Tile:
    """The tile nearest to the middle of the reading order that is not blank; if all are, the furthest."""
    tiling = settings.tiling(image.shape)
    from_the_middle = sorted(range(len(tiling)), key=lambda number: abs(number - len(tiling) // 2))
    for tile in cut(image, tiling, from_the_middle):
        if not tile.is_blank:
            break
    return tile


def steps_in_one_pass(sampler: Sampler, image: Image, settings: Settings) -> Iterator[Detections]:
    """The detections after each step, as it is asked for. They end early if the image must be tiled or split."""
    tiling = settings.tiling(image.shape)
    if len(tiling) > 1:
        return
    (tile,) = cut(image, tiling)
    for (rows,) in sampler.steps(Job([tile.pixels], settings.for_tile(image.shape))):
        if crowds.must_split(rows, image.shape, settings):
            return
        yield settings.chosen_classes(to_detections(rows, image.shape, settings))


def read_tiles(
    image: Image | DiffdetError, variants: Sequence[Settings], numbers: Iterable[int] | None = None
) -> Iterator[Tile | Outcome]:
    """The tiles that the model must see, and in their places the outcomes of those that it need not."""
    if isinstance(image, DiffdetError):
        yield Outcome.failure(image)
        return
    settings = variants[0]
    try:
        for tile in cut(image, settings.tiling(image.shape), numbers):
            # A whole image always runs, since callers warm a detector up on zeros.
            if len(tile.place.tiling) > 1 and tile.is_blank:
                yield Outcome(tile.place, [Detections.none(settings.manifest.classes)] * len(variants))
            else:
                yield tile
    except DiffdetError as error:
        yield Outcome.failure(error)


@dataclass
class _Batch:
    """Tiles that run together, in order among the outcomes that needed no run."""

    items: list[Tile | Outcome]
    kind: tuple[object, ...] | None = None
    pending: Pending | None = None
    cannot_wait: bool = False  # for the next batch to be started before it is finished

    @property
    def tiles(self) -> list[Tile]:
        return [item for item in self.items if isinstance(item, Tile)]


def _cannot_wait(item: Tile | Outcome) -> bool:
    """A GPU image is read where it lies, so it must be done with before its owner makes the next."""
    failed = isinstance(item, Outcome) and isinstance(item.found, DiffdetError)
    return failed or (item.place.last and isinstance(item.place.image, GpuImage))


@dataclass(frozen=True)
class TileRunner:
    """Detects under these `variants`, which tile as the first does. Up to `batch` tiles of one size run together."""

    start: Start
    variants: Sequence[Settings]
    batch: int = 1

    def detect(
        self, images: Iterable[Image | DiffdetError], advance: Callable[[float], object] | None = None
    ) -> Iterator[tuple[Image, list[Detections] | DiffdetError]]:
        """Yield each image with its detections or its error, in order."""
        items = (item for image in images for item in read_tiles(image, self.variants))
        return join_tiles(self.run(items), self.variants, advance)

    def detect_one(self, image: Image) -> list[Detections]:
        ((_, found),) = self.detect([image])
        if isinstance(found, DiffdetError):
            raise found
        return found

    def run(self, items: Iterable[Tile | Outcome]) -> Iterator[Outcome]:
        """The outcome of each tile, in order. The next batch is on its way to the device while the last one runs."""
        running: _Batch | None = None
        for batch in self._batches(items):
            if tiles := batch.tiles:
                pixels = [tile.pixels for tile in tiles]
                batch.pending = self.start([Job(pixels, own.for_tile(pixels[0].shape)) for own in self.variants])
            if running:
                yield from self._finish(running)
            running = batch
            if batch.cannot_wait:
                yield from self._finish(batch)
                running = None
        if running:
            yield from self._finish(running)

    def _batches(self, items: Iterable[Tile | Outcome]) -> Iterator[_Batch]:
        """Runs of tiles with one canvas, since more padding would change their detections."""
        batch = _Batch([])
        try:
            for item in items:
                if isinstance(item, Tile):
                    canvas = self.variants[0].manifest.resize.canvas(item.pixels.shape)
                    kind = isinstance(item.pixels, GpuImage), canvas
                    if batch.kind not in (None, kind):
                        yield batch
                        batch = _Batch([])
                    batch.kind = kind
                batch.items.append(item)
                batch.cannot_wait = _cannot_wait(item)
                if batch.cannot_wait or len(batch.tiles) in (0, self.batch) or len(batch.items) >= 4 * MAX_BATCH:
                    yield batch
                    batch = _Batch([])
        except Exception:  # from the caller's source, such as a video that is cut short: what it gave is not lost
            yield replace(batch, cannot_wait=True)
            raise
        if batch.items:
            yield batch

    def _finish(self, batch: _Batch) -> Iterator[Outcome]:
        all_rows = iter(batch.pending.wait() if batch.pending else [])
        for item in batch.items:
            if isinstance(item, Outcome):
                yield item
                continue
            rows = [next(all_rows) for _ in self.variants]
            try:
                found: list[Detections] | DiffdetError = self._detections(item, rows)
            except DiffdetError as error:
                found = error
            yield Outcome(item.place, found)

    def _detections(self, tile: Tile, rows: list[np.ndarray]) -> list[Detections]:
        shape = tile.pixels.shape
        found = [to_detections(own, shape, settings) for own, settings in zip(rows, self.variants, strict=True)]
        if not crowds.must_split(rows[-1], shape, self.variants[-1]):
            return found
        parts = replace(self, variants=[crowds.for_parts(shape, settings) for settings in self.variants])
        overlap = parts.variants[0].tiling(shape).overlap
        return [
            one_class_each(crowds.with_large_objects(in_parts, in_whole, overlap), settings)
            for in_parts, in_whole, settings in zip(parts.detect_one(tile.pixels), found, self.variants, strict=True)
        ]


def join_tiles(
    outcomes: Iterable[Outcome], variants: Sequence[Settings], advance: Callable[[float], object] | None = None
) -> Iterator[tuple[Image, list[Detections] | DiffdetError]]:
    """Yield each image with its detections under each variant, or `NO_IMAGE` with its first error.

    After each tile, `advance` gets that tile's share of its image.
    """
    parts: list[list[Detections]] = []
    error: DiffdetError | None = None
    for (image, tiling, last), found in outcomes:
        if isinstance(found, DiffdetError):
            error = error or found
        else:
            parts.append(found)
        if advance:
            advance(1 / len(tiling))
        if not last:
            continue
        if error:
            yield NO_IMAGE, error
        else:
            yield image, [_merge([part[i] for part in parts], tiling, own) for i, own in enumerate(variants)]
        parts, error = [], None


def _merge(parts: Sequence[Detections], tiling: Tiling, settings: Settings) -> Detections:
    """An image's detections, from those of each of its tiles."""
    if len(parts) == 1:
        return settings.chosen_classes(parts[0])
    boxes = np.concatenate([part.boxes for part in parts])
    scores = np.concatenate([part.scores for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    tiles = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    # Two tiles' boxes for one object overlap less than duplicates within a tile, so merge at an IoU of 0.5 at most.
    best, whole = tiling.merge(boxes, scores, labels, tiles, min(settings.manifest.nms, 0.5))
    merged = Detections(whole.astype(np.float32), scores[best], labels[best], settings.manifest.classes)
    return settings.chosen_classes(one_class_each(merged, settings))
