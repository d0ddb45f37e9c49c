"""The TensorRT plugin, which is C++, launches RoIAlign in the sizes that Python does."""

import ctypes
import itertools

from diffdet.plugins.kernels import FilteredRoiAlign, PoolSpec, RoiAlign
from stand_in.libraries import simulator


def pooling(bins, channels, address=16):
    """Its addresses are never read."""
    return RoiAlign.of(PoolSpec((4,), bins), [(address, (2, 8, 8, channels))], 16, 30, 16, half=True)


def assert_same_sizes(plugin_sizes, kernel):
    sizes = (ctypes.c_int * 3)()
    plugin_sizes(ctypes.byref(kernel), sizes)
    (launch,) = kernel.launches()
    assert (launch.grid, launch.block) == ((sizes[0], sizes[1], 1), (sizes[2], 1, 1))


def test_roi_align():
    for bins, channels, address in itertools.product([1, 3, 7, 64], [1, 12, 96, 256], [16, 18]):
        assert_same_sizes(simulator().plugin_roi_align_sizes, pooling(bins, channels, address))


def test_filtered_roi_align():
    kernel = FilteredRoiAlign(pooling(7, 256), 16, 16, 16, 64, 256 * 64)
    assert_same_sizes(simulator().plugin_filtered_roi_align_sizes, kernel)
