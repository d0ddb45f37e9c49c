"""The native library's C interface (`diffdet.h`), through ctypes.

Arguments are raw addresses, so NumPy, PyTorch and pycuda can all call it. With `stream=None` a call
runs on the host, on host memory, through the same arithmetic as the kernel.
"""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_char_p, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

LIBRARY = Path(__file__).with_name("libdiffdet_plugins.so")
ROI_ALIGN_PLUGIN = "MultiLevelRoiAlign"
PLUGIN_NAMESPACE = "diffdet"
PLUGIN_VERSION = "1"
MAX_LEVELS = 6
MAX_CANDIDATES = 65536
MAX_SAMPLES = 256
"""Adaptive sampling takes no more per bin and axis, which bounds the time that a wild box costs."""


class Level(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("height", c_int), ("width", c_int), ("stride", c_float))


class _RoiAlign(ctypes.Structure):
    _fields_ = (
        ("levels", Level * MAX_LEVELS),
        ("boxes", c_void_p),
        ("output", c_void_p),
        *((name, c_int) for name in ("level_count", "batch", "boxes_per_image", "channels", "bins")),
        *((name, c_int) for name in ("samples", "half", "orientations")),
        ("finest", c_float),
    )


class Nms(ctypes.Structure):
    """The arguments of `nms`; see `DiffdetNms` in diffdet.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("boxes", "scores", "detections", "workspace")),
        *((name, c_int) for name in ("steps", "batch", "boxes_per_step", "classes")),
        ("threshold", c_float),
    )


def is_built() -> bool:
    return LIBRARY.exists()


@functools.cache
def library() -> ctypes.CDLL:
    """Load the library. This creates no CUDA context and needs no driver."""
    loaded = ctypes.CDLL(str(LIBRARY))
    for name in ("roi_align", "roi_align_host", "nms", "nms_host"):
        getattr(loaded, f"diffdet_{name}").restype = c_char_p
    loaded.diffdet_nms_workspace.restype = c_size_t
    return loaded


def tensorrt_major() -> int:
    """The major version of the TensorRT headers that the plugins were built with; 0 if none were."""
    return library().diffdet_tensorrt_major() if is_built() else 0


def _call(name: str, arguments: ctypes.Structure, stream: int | None) -> None:
    if stream is None:
        failure = getattr(library(), f"diffdet_{name}_host")(ctypes.byref(arguments))
    else:
        failure = getattr(library(), f"diffdet_{name}")(ctypes.byref(arguments), c_void_p(stream))
    if failure:
        raise RuntimeError(f"{name}: {failure.decode()}")


def roi_align(levels: Sequence[Level], boxes: int, output: int, *, stream: int | None, **settings: float) -> None:
    """Multi-level rotated RoIAlign; `settings` are the other fields of `DiffdetRoiAlign`."""
    _call("roi_align", _RoiAlign((Level * MAX_LEVELS)(*levels), boxes, output, len(levels), **settings), stream)


def nms_workspace(arguments: Nms) -> int:
    """The bytes of device scratch memory that `nms` needs for these counts."""
    return library().diffdet_nms_workspace(ctypes.byref(arguments))


def nms(arguments: Nms, stream: int | None) -> None:
    """Pick each step's best (box, class) pairs, pool the steps and suppress within each class."""
    _call("nms", arguments, stream)


def paired_iou(a: int, b: int, output: int, count: int) -> None:
    """The kernels' IoU of `count` pairs of float32 boxes, on the host."""
    library().diffdet_iou_host(c_void_p(a), c_void_p(b), c_void_p(output), count)
