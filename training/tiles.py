"""Cuts whole scenes into the tiles that the model will meet at inference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.drawing import write_picture
from ..data.images import open_image
from ..data.labels import Sample
from ..data.levels import ReadOptions
from ..data.pictures import Picture
from ..data.progress import progress
from ..engine.tiling import cut
from ..geometry.overlap import visible_fraction
from ..geometry.tiles import Tiling
from ..models.spec import ModelSpec

_WHOLE = 0.7  # as in DOTA's kit, an object with less of its area in a tile is difficult there


def _part(sample: Sample, image: Path, corner: tuple[int, int], size: np.ndarray) -> Sample:
    """The objects that show in the tile at `corner` = (x, y), of `size` = (w, h)."""
    boxes = sample.boxes - [*corner, 0, 0, 0]
    share = visible_fraction(boxes, size)
    seen = np.flatnonzero(share > 0.05)
    return replace(
        sample,
        image=image,
        boxes=boxes[seen],
        names=tuple(sample.names[index] for index in seen),
        difficult=(sample.difficult | (share < _WHOLE))[seen],
        upright=sample.upright[seen],
        areas=None,
        xyxy=None,
    )


def cut_scenes(
    samples: Sequence[Sample],
    spec: ModelSpec,
    folder: Path,
    tile: int | None,
    overlap: int | None,
    read_options: ReadOptions,
) -> Iterator[Sample]:
    """The samples, with each scene replaced by tiles in `folder`, so that it is decoded and measured only once."""
    for number, sample in enumerate(progress(samples, "cutting scenes", len(samples))):
        scene = open_image(sample.image, read_options)
        tiling = Tiling.for_model(scene.shape, spec.resize, spec.upright, tile, overlap)
        if len(tiling) == 1 and isinstance(scene, Picture) and read_options == ReadOptions():
            yield sample
            continue
        for _, (rows, cols), pixels in cut(scene, tiling):
            assert isinstance(pixels, np.ndarray)
            path = folder / str(number) / f"{sample.image.stem}-{rows.start}-{cols.start}.png"
            part = _part(sample, path, (cols.start, rows.start), np.array(pixels.shape[1::-1]))
            # Only black tiles are dropped, not all blank ones: stored runs' fingerprints list their tiles.
            if part.names or pixels.any():
                write_picture(path, pixels)
                yield part
