"""The native library's C interface, through ctypes. `diffdet.h` documents every field.

Arguments are raw addresses, so NumPy, PyTorch and pycuda can all call it.
"""

import ctypes
import functools
from ctypes import c_char_p, c_float, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, ClassVar

LIBRARY = Path(__file__).with_name("libdiffdet_plugins.so")
ROI_ALIGN_PLUGIN = "MultiLevelRoiAlign"
PLUGIN_NAMESPACE = "diffdet"
PLUGIN_VERSION = "1"
MAX_LEVELS = 6
MAX_CANDIDATES = 65536
MAX_SAMPLES = 256
"""Adaptive sampling takes no more per bin and axis, which bounds the time that a wild box costs."""


@functools.cache
def is_built() -> bool:
    return LIBRARY.exists()


@functools.cache
def library() -> ctypes.CDLL:
    """Load the library. This creates no CUDA context and needs no driver."""
    return ctypes.CDLL(str(LIBRARY))


def tensorrt_major() -> int:
    """The major version of the TensorRT headers that the plugins were built with; 0 if none were."""
    return library().diffdet_tensorrt_major() if is_built() else 0


def _of(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Kernel(ctypes.Structure):
    """A kernel's arguments."""

    function: ClassVar[str]

    def run(self, stream: int | None) -> None:
        """Launch on a stream. With None, run the same arithmetic on the host, on host memory."""
        function = getattr(library(), f"diffdet_{self.function}{'_host' if stream is None else ''}")
        function.restype = c_char_p
        if failure := function(ctypes.byref(self), *([] if stream is None else [c_void_p(stream)])):
            raise RuntimeError(f"{self.function}: {failure.decode()}")


class Level(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_of(c_int, "height width"), ("stride", c_float))


Levels = Level * MAX_LEVELS


class RoiAlign(Kernel):
    function = "roi_align"
    _fields_ = (
        ("levels", Levels),
        *_of(c_void_p, "boxes output"),
        *_of(c_int, "level_count batch boxes_per_image channels bins samples half orientations"),
        ("finest", c_float),
    )


class Nms(Kernel):
    function = "nms"
    _fields_ = (
        *_of(c_void_p, "boxes scores detections workspace"),
        *_of(c_int, "steps batch boxes_per_step classes"),
        ("threshold", c_float),
    )

    def workspace_bytes(self) -> int:
        function = library().diffdet_nms_workspace
        function.restype = c_size_t
        return function(ctypes.byref(self))


class Resize(Kernel):
    function = "resize"
    _fields_ = (
        *_of(c_void_p, "source canvas"),
        ("pitch", c_size_t),
        *_of(c_int, "source_height source_width height width canvas_height canvas_width pixel_bytes bgr antialias"),
    )


class Norm(Kernel):
    function = "norm"
    _fields_ = (*_of(c_void_p, "input residual scale shift output"), *_of(c_int, "rows width relu"))


class Merge(Kernel):
    function = "merge"
    _fields_ = (*_of(c_void_p, "map bias coarser"), *_of(c_int, "batch channels height width"))


class MaxPool(Kernel):
    function = "max_pool"
    _fields_ = (*_of(c_void_p, "input output"), *_of(c_int, "batch channels height width"))


class StemInput(Kernel):
    function = "stem_input"
    _fields_ = (*_of(c_void_p, "image sizes mean deviation output"), *_of(c_int, "batch height width"))


def paired_iou(a: int, b: int, output: int, count: int) -> None:
    """The kernels' IoU of `count` pairs of float32 boxes, on the host."""
    library().diffdet_iou_host(c_void_p(a), c_void_p(b), c_void_p(output), count)
