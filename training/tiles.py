"""Cuts whole scenes into the tiles that the model will meet at inference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data.drawing import write_picture
from ..data.images import open_image
from ..data.labels import Sample
from ..data.levels import Reading
from ..data.pictures import Picture
from ..data.progress import progress
from ..geometry.overlap import visible_share
from ..geometry.tiles import Tiling, default_tile
from ..models.spec import ModelSpec

_WHOLE = 0.7  # as in DOTA's kit, an object with less of its area in a tile is difficult there


def cut_scenes(
    samples: Sequence[Sample], spec: ModelSpec, folder: Path, tile: int | None, overlap: int | None, reading: Reading
) -> Iterator[Sample]:
    """The samples, with each scene replaced by tiles in `folder`, so that it is decoded and measured only once."""
    for number, sample in enumerate(progress(samples, "cutting scenes", len(samples))):
        scene = open_image(sample.image, reading)
        side = default_tile(scene.shape, spec.resize, spec.upright) if tile is None else tile
        tiling = Tiling.of(scene.shape, side, overlap)
        if len(tiling) == 1 and isinstance(scene, Picture) and reading == Reading():
            yield sample
            continue
        for rows, cols in tiling.windows():
            pixels, path = (
                scene[rows, cols],
                folder / str(number) / f"{sample.image.stem}-{rows.start}-{cols.start}.png",
            )
            boxes = sample.boxes - [cols.start, rows.start, 0, 0, 0]
            share = visible_share(boxes, np.array(pixels.shape[1::-1]))
            seen = np.flatnonzero(share > 0.05)
            if len(seen) or pixels.any():
                write_picture(path, pixels)
                names = tuple(sample.names[index] for index in seen)
                difficult, upright = (sample.difficult | (share < _WHOLE))[seen], sample.upright[seen]
                yield replace(
                    sample,
                    image=path,
                    boxes=boxes[seen],
                    names=names,
                    difficult=difficult,
                    areas=None,
                    hulls=None,
                    upright=upright,
                )
