"""Cutting a scene into overlapping tiles, and joining what was found in them."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ..errors import check_whole
from .boxes import corners, min_area_box
from .overlap import intersection, near_pairs
from .resize import Resize

Window = tuple[slice, slice]
"""Rows and columns."""

_DOTA_TILE, _DOTA_OVERLAP = 1024, 200
_WEAK = 0.5  # a look that scores less than this share of the best one does not shape the box
_COVERED = 0.7


def check_tiles(tile: int | None, overlap: int | None, rule: Resize) -> None:
    if tile not in (None, 0):
        check_whole("tile", tile, 64, 8192)
    if overlap is not None:
        check_whole("overlap", overlap, 8, (tile or rule.tile_side) // 2)


def default_tile(shape: tuple[int, ...], rule: Resize, upright: bool) -> int:
    """The model's own tile for an image that it would shrink too far, and otherwise 0.

    Upright models are made for photographs, whose objects grow with the resolution.
    """
    whole = max(shape[:2]) <= _DOTA_TILE or rule.factor(shape) >= (0.25 if upright else 0.8)
    return 0 if whole else rule.tile_side


@dataclass(frozen=True)
class Tiling:
    """Evenly spaced tiles of one size, in reading order, that overlap by at least `overlap`."""

    height: int
    width: int
    tile: int
    overlap: int

    @classmethod
    def of(cls, shape: tuple[int, ...], tile: int, overlap: int | None = None) -> "Tiling":
        """A `tile` of 0 is the whole image. The default overlap is in DOTA's proportion."""
        tile = tile or max(shape[:2])
        return cls(*shape[:2], tile, round(tile * _DOTA_OVERLAP / _DOTA_TILE) if overlap is None else overlap)  # type: ignore[call-arg]

    @classmethod
    def for_model(
        cls, shape: tuple[int, ...], rule: Resize, upright: bool, tile: int | None, overlap: int | None
    ) -> "Tiling":
        """The tiles that a user chose, or with None those that the model needs."""
        return cls.of(shape, default_tile(shape, rule, upright) if tile is None else tile, overlap)

    def _count(self, length: int) -> int:
        return 1 if length <= self.tile else math.ceil((length - self.overlap) / (self.tile - self.overlap))

    def _spans(self, length: int) -> np.ndarray:
        """(tiles, 2): where each starts and ends along one axis."""
        side = min(self.tile, length)
        return np.linspace(0, length - side, self._count(length)).round().astype(int)[:, None] + [0, side]

    def __len__(self) -> int:
        return self._count(self.height) * self._count(self.width)

    def windows(self) -> list[Window]:
        rows, cols = ([slice(*span) for span in self._spans(n).tolist()] for n in (self.height, self.width))
        return [(row, col) for row in rows for col in cols]

    def _bounds(self, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The extents and the cores of tiles (n,), each (n, xy, low and high). Cores meet mid-overlap."""
        extents, cores = [], []
        for length, index in zip(
            (self.width, self.height), np.divmod(tiles, self._count(self.width))[::-1], strict=True
        ):
            spans = self._spans(length)
            seams = np.concatenate([[-np.inf], (spans[:-1, 1] + spans[1:, 0]) / 2, [np.inf]])
            extents.append(spans[index])
            cores.append(np.stack([seams[index], seams[index + 1]], -1))
        return np.stack(extents, 1), np.stack(cores, 1)

    def merge(
        self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, tiles: np.ndarray, threshold: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each object once: the index of its best look, best first, and its whole box in the scene's pixels.

        `boxes` are in pixels of their `tiles`. A tile answers for its core and a little more, so it sees whole
        any object that is smaller than the overlap. A larger one is put together from its pieces.
        """
        extents, cores = self._bounds(tiles)
        boxes = np.column_stack([boxes[:, :2] + extents[..., 0], boxes[:, 2:]]).astype(np.float64)
        slack, margin = self.overlap / 4, self.overlap / 16
        owned = ((boxes[:, :2] > cores[..., 0] - slack) & (boxes[:, :2] < cores[..., 1] + slack)).all(1)
        order = np.flatnonzero(owned)[np.argsort(-scores[owned], kind="stable")]
        boxes, scores, labels, tiles, extents, cores = (
            x[order] for x in (boxes, scores, labels, tiles, extents, cores)
        )

        outlines = corners(boxes)
        gaps = np.stack([outlines.min(1) - extents[..., 0], extents[..., 1] - outlines.max(1)], -1)
        cut = ((gaps < margin) & np.isfinite(cores)).any((1, 2))
        a, b = near_pairs(boxes, boxes)
        wanted = (a < b) & (tiles[a] != tiles[b]) & (labels[a] == labels[b])
        a, b = a[wanted], b[wanted]
        same = _shared_iou(boxes[a], boxes[b], extents[a], extents[b], cut[a] | cut[b]) > threshold
        kept = _join(np.column_stack([a, b])[same], boxes, scores, tiles, cut)
        return order[kept], boxes[kept]


def _shared_iou(a: np.ndarray, b: np.ndarray, of_a: np.ndarray, of_b: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """IoU of paired boxes; where one is cut, only within the part of the scene that both their tiles see."""
    low, high = np.maximum(of_a[..., 0], of_b[..., 0]), np.minimum(of_a[..., 1], of_b[..., 1])
    zone = np.column_stack([(low + high) / 2, (high - low).clip(0), np.zeros(len(a))])
    area_a, area_b = (np.where(cut, intersection(x, zone), x[:, 2] * x[:, 3]) for x in (a, b))
    shared = np.minimum(intersection(a, b), np.minimum(area_a, area_b))
    return shared / np.maximum(area_a + area_b - shared, 1e-6)


def _join(pairs: np.ndarray, boxes: np.ndarray, scores: np.ndarray, tiles: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """Which boxes, given best first, lead a group of looks at one object. A leader's box is made whole in place."""
    matches = defaultdict(list)
    for a, b in pairs.tolist():
        matches[a].append(b)
        matches[b].append(a)
    kept = np.ones(len(boxes), bool)
    for leader in sorted(matches):
        looks = [leader] if kept[leader] else []
        for look in looks:  # which grows, by one tile at a time, so that it cannot run along a row of neighbours
            for other in sorted(matches[look]):
                if other > leader and kept[other]:
                    fresh = all(tiles[other] != tiles[known] for known in looks)
                    kept[other] = not (fresh or look == leader)
                    if fresh and scores[other] >= _WEAK * scores[leader]:
                        looks.append(other)
        if len(looks) > 1 and cut[leader]:
            boxes[leader] = _whole(boxes[sorted(looks)], cut[sorted(looks)])
    return kept


def _whole(looks: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """The best uncut look that covers the pieces, or else the box round them all."""
    pieces = looks[cut]
    for box in looks[~cut]:
        if (intersection(pieces, np.broadcast_to(box, pieces.shape)) >= _COVERED * pieces[:, 2] * pieces[:, 3]).all():
            return box
    return min_area_box(corners(looks).reshape(1, -1, 2), looks[None, :, 4])[0]
