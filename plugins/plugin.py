"""The TensorRT plugin's name, and the path of its library. `pip install` builds that if it finds TensorRT's headers."""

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
    """Return the TensorRT major version that the library was built for, or None if there is none. Needs no driver."""
    if not LIBRARY.exists():
        return None
    return ctypes.CDLL(str(LIBRARY)).diffdet_tensorrt_major()
