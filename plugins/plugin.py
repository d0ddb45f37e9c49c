"""The TensorRT plugin's names, and its library, which installing builds where TensorRT's headers are."""

import ctypes
import functools
from pathlib import Path

NAME = "MultiLevelRoiAlign"
NAMESPACE = "diffdet"
VERSION = "1"

_FOLDER = Path(__file__).resolve().parent
LIBRARY = _FOLDER / "libdiffdet_plugins.so"
FAILURE_LOG = _FOLDER / "plugin-build.log"
"""What CMake printed, if installing tried to build the library and could not."""


@functools.cache
def tensorrt_major() -> int | None:
    """The major version of TensorRT that the library was built for; None if it was not built. Needs no driver."""
    if not LIBRARY.exists():
        return None
    return ctypes.CDLL(str(LIBRARY)).diffdet_tensorrt_major()
