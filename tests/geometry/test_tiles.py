import math

import numpy as np
import pytest
from diffdet.data.labels import read_dataset
from diffdet.geometry import corners, iou
from diffdet.geometry.boxes import min_area_box
from diffdet.geometry.overlap import may_overlap, near_pairs
from diffdet.geometry.resize import Resize
from diffdet.geometry.tiles import Tiling, default_tile
from hypothesis import given
from hypothesis import strategies as st
from support import random_boxes

shapely = pytest.importorskip("shapely")


def seen_and_merged(boxes, labels, tiling, threshold=0.3, seed=0):
    """Merge what a perfect detector would give: in each tile, the box round the visible part of each object."""
    detections, outlines = [], shapely.polygons(corners(boxes))
    for tile, (rows, cols) in enumerate(tiling.windows()):
        parts = shapely.intersection(outlines, shapely.box(cols.start, rows.start, cols.stop, rows.stop))
        for index in np.flatnonzero(shapely.area(parts) > 1):
            points = shapely.get_coordinates(parts[index]) - [cols.start, rows.start]
            box = min_area_box(points[None], boxes[None, index, 4:].reshape(1, 1))[0]
            detections.append([*box, labels[index], tile])
    detections = np.array(detections)
    scores = np.random.default_rng(seed).uniform(0.6, 1, len(detections))  # a piece may well outscore the whole
    return tiling.merge(detections[:, :5], scores, detections[:, 5], detections[:, 6].astype(int), threshold)[1]


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(64, 1100), st.integers(8, 32))
def test_tiles_have_one_size_cover_the_scene_and_overlap(height, width, tile, overlap):
    tiling = Tiling(height, width, tile, overlap)
    windows = tiling.windows()
    assert len(windows) == len(tiling)
    for axis, length in enumerate((height, width)):
        spans = np.array(sorted({(window[axis].start, window[axis].stop) for window in windows}))
        assert (spans[0, 0], spans[-1, 1]) == (0, length) and (np.diff(spans) == min(tile, length)).all()
        assert (spans[:-1, 1] - spans[1:, 0] >= overlap).all()


def test_scenes_are_tiled_by_default_and_photographs_are_not():
    assert [default_tile((n, n), Resize(), False) for n in (1024, 1280, 1400)] == [0, 0, 1024]
    assert [default_tile(shape, Resize(1333, 800), True) for shape in ((3000, 4000), (9000, 9000))] == [0, 800]


@pytest.mark.parametrize(("tile", "overlap"), [(1024, 200), (512, 100), (256, 50), (200, 24)])
def test_each_of_536_moored_ships_comes_back_once_and_whole(shared, tile, overlap):
    sample = read_dataset(shared / "data" / "formats" / "dota")[0]
    boxes = sample.boxes + np.array([16, 16, 0, 0, 0])  # so that the image's own edge cuts none
    merged = seen_and_merged(boxes, sample.labels(("ship", "harbor")), Tiling(1230, 1160, tile, overlap))
    assert len(merged) == len(boxes) == 536
    assert iou(boxes, merged).max(1).min() > 0.9


def test_neighbours_at_45_degrees_in_an_overlap_both_survive():
    ships = np.array([[900 + 17 * n, 500 - 17 * n, 150, 20, math.pi / 4] for n in range(3)])
    merged = seen_and_merged(ships, [0, 0, 0], Tiling(1024, 1848, 1024, 200))
    assert len(merged) == 3 and iou(ships, merged).max(1).min() > 0.999


@given(st.floats(-1.57, 1.57), st.floats(150, 900), st.floats(20, 140), st.integers(0, 200))
def test_an_object_larger_than_the_overlap_is_put_together(angle, length, beam, shift):
    box = np.array([[500 + shift, 600, length, beam, angle]])
    merged = seen_and_merged(box, [0], Tiling(1200, 1200, 256, 50), seed=shift)
    assert len(merged) == 1 and iou(box, merged) > 0.95


@given(st.integers(0, 2**32), st.integers(0, 600), st.integers(0, 600))
def test_near_pairs_equal_the_dense_test(seed, n, m):
    rng = np.random.default_rng(seed)
    a, b = (random_boxes(rng, count, extent=900).astype(float) for count in (n, m))
    assert sorted(zip(*near_pairs(a, b), strict=True)) == sorted(zip(*np.nonzero(may_overlap(a, b)), strict=True))
