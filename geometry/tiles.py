"""Cuts a scene into overlapping tiles, and merges their detections."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ..errors import check_whole
from .boxes import corners, min_area_box
from .overlap import intersection, near_pairs
from .resize import Resize

Window = tuple[slice, slice]
"""The rows and the columns of a tile in its scene."""

_DOTA_TILE, _DOTA_OVERLAP = 1024, 200
_MIN_SCORE_RATIO = 0.5  # a detection with less than this fraction of its group's best score does not shape the box
_MIN_COVERAGE = 0.7  # an uncut box stands for the whole object if it covers this fraction of each cut piece


def check_tiles(tile: int | None, overlap: int | None, rule: Resize) -> None:
    """Refuse a tile size or an overlap that is out of range. None stands for the default."""
    if tile not in (None, 0):
        check_whole("tile", tile, 64, 8192)
    if overlap is not None:
        check_whole("overlap", overlap, 8, (tile or rule.tile_side) // 2)


def default_tile(shape: tuple[int, ...], rule: Resize, upright: bool) -> int:
    """Return the model's tile size for an image that it would otherwise shrink too far, or 0 for no tiling.

    Upright models may shrink an image further: they are made for photographs, whose objects grow with the resolution.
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
        """Return the tiling of an image.

        A `tile` of 0 is the whole image. The default overlap is in DOTA's proportion, 200 pixels of 1024.
        """
        height, width = shape[:2]
        tile = tile or max(height, width)
        if overlap is None:
            overlap = round(tile * _DOTA_OVERLAP / _DOTA_TILE)
        return cls(height, width, tile, overlap)

    @classmethod
    def for_model(
        cls, shape: tuple[int, ...], rule: Resize, upright: bool, tile: int | None, overlap: int | None
    ) -> "Tiling":
        """Return the tiling that the user chose, or the model's default where `tile` or `overlap` is None."""
        return cls.of(shape, default_tile(shape, rule, upright) if tile is None else tile, overlap)

    def _count(self, length: int) -> int:
        """Return the number of tiles along an axis of this length."""
        return 1 if length <= self.tile else math.ceil((length - self.overlap) / (self.tile - self.overlap))

    def _spans(self, length: int) -> np.ndarray:
        """Return the start and the end (tiles, 2) of each tile along an axis of this length."""
        side = min(self.tile, length)
        return np.linspace(0, length - side, self._count(length)).round().astype(int)[:, None] + [0, side]

    def __len__(self) -> int:
        return self._count(self.height) * self._count(self.width)

    def windows(self) -> list[Window]:
        """Return the rows and columns of each tile, in reading order."""
        rows = [slice(start, end) for start, end in self._spans(self.height).tolist()]
        cols = [slice(start, end) for start, end in self._spans(self.width).tolist()]
        return [(row, col) for row in rows for col in cols]

    def _bounds(self, tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the extents and the cores of the tiles with these indices (n,).

        Both are (n, 2, 2): x and y, then start and end. The cores of neighbouring tiles meet in the middle of their
        overlap, and reach to infinity at the scene's border.
        """
        extents, cores = [], []
        rows, cols = np.divmod(tiles, self._count(self.width))
        for length, index in ((self.width, cols), (self.height, rows)):
            spans = self._spans(length)
            seams = np.concatenate([[-np.inf], (spans[:-1, 1] + spans[1:, 0]) / 2, [np.inf]])
            extents.append(spans[index])
            cores.append(np.stack([seams[index], seams[index + 1]], -1))
        return np.stack(extents, 1), np.stack(cores, 1)

    def merge(
        self, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, tiles: np.ndarray, threshold: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Merge the tiles' detections, so that each object appears once.

        A tile keeps the detections whose centre is in its core or just outside it, so any object that is smaller than
        the overlap is seen whole. A larger object is put together from its pieces.

        Args:
            boxes: (n, 5), each in the pixels of its tile.
            scores: (n,).
            labels: (n,).
            tiles: (n,), the index of each detection's tile.
            threshold: the IoU above which detections from two tiles are one object.

        Returns:
            The index of each object's best detection, best first, and the object's whole box in the scene's pixels.
        """
        extents, cores = self._bounds(tiles)
        boxes = np.column_stack([boxes[:, :2] + extents[..., 0], boxes[:, 2:]]).astype(np.float64)
        slack, margin = self.overlap / 4, self.overlap / 16
        in_core = ((boxes[:, :2] > cores[..., 0] - slack) & (boxes[:, :2] < cores[..., 1] + slack)).all(1)
        order = np.flatnonzero(in_core)[np.argsort(-scores[in_core], kind="stable")]
        boxes, scores, labels, tiles, extents, cores = (
            x[order] for x in (boxes, scores, labels, tiles, extents, cores)
        )

        outlines = corners(boxes)
        gaps = np.stack([outlines.min(1) - extents[..., 0], extents[..., 1] - outlines.max(1)], -1)
        # A box is cut if it reaches an edge of its tile that is not an edge of the scene.
        cut = ((gaps < margin) & np.isfinite(cores)).any((1, 2))
        a, b = near_pairs(boxes, boxes)
        comparable = (a < b) & (tiles[a] != tiles[b]) & (labels[a] == labels[b])
        a, b = a[comparable], b[comparable]
        same_object = _iou_in_common_area(boxes[a], boxes[b], extents[a], extents[b], cut[a] | cut[b]) > threshold
        kept = _merge_groups(np.column_stack([a, b])[same_object], boxes, scores, tiles, cut)
        return order[kept], boxes[kept]


def _iou_in_common_area(
    a: np.ndarray, b: np.ndarray, extents_a: np.ndarray, extents_b: np.ndarray, cut: np.ndarray
) -> np.ndarray:
    """Return the IoU of paired boxes. Where `cut` is set, only the area that both their tiles see is counted."""
    low, high = np.maximum(extents_a[..., 0], extents_b[..., 0]), np.minimum(extents_a[..., 1], extents_b[..., 1])
    common_area = np.column_stack([(low + high) / 2, (high - low).clip(0), np.zeros(len(a))])
    area_a, area_b = (np.where(cut, intersection(x, common_area), x[:, 2] * x[:, 3]) for x in (a, b))
    shared = np.minimum(intersection(a, b), np.minimum(area_a, area_b))
    return shared / np.maximum(area_a + area_b - shared, 1e-6)


def _merge_groups(
    pairs: np.ndarray, boxes: np.ndarray, scores: np.ndarray, tiles: np.ndarray, cut: np.ndarray
) -> np.ndarray:
    """Group the detections of each object, and return a mask of those to keep: the best of each group.

    The detections are sorted best first, and `pairs` (k, 2) are those that match. Where a group's best box is cut,
    it is replaced in `boxes` by the object's whole box.
    """
    matches = defaultdict(list)
    for a, b in pairs.tolist():
        matches[a].append(b)
        matches[b].append(a)
    kept = np.ones(len(boxes), bool)
    for best in sorted(matches):
        if not kept[best]:
            continue
        # The group grows during the loop. It takes one detection from each tile at most, so that it cannot spread
        # along a row of neighbouring objects.
        group = [best]
        for member in group:
            for other in sorted(matches[member]):
                if other <= best or not kept[other]:
                    continue
                from_new_tile = all(tiles[other] != tiles[known] for known in group)
                if from_new_tile or member == best:
                    kept[other] = False
                if from_new_tile and scores[other] >= _MIN_SCORE_RATIO * scores[best]:
                    group.append(other)
        if len(group) > 1 and cut[best]:
            group.sort()
            boxes[best] = _whole_box(boxes[group], cut[group])
    return kept


def _whole_box(boxes: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """Return the best uncut box of a group (n, 5) that covers its cut pieces, or else the box round them all."""
    pieces = boxes[cut]
    for box in boxes[~cut]:
        covered = intersection(pieces, np.broadcast_to(box, pieces.shape))
        if (covered >= _MIN_COVERAGE * pieces[:, 2] * pieces[:, 3]).all():
            return box
    return min_area_box(corners(boxes).reshape(1, -1, 2), boxes[None, :, 4])[0]
