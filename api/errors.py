"""The one exception that diffdet raises for problems that its user can put right."""

import numbers
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_TORCH = ("torch", "torchvision", "timm", "safetensors")
EXTRAS = {
    "torch": _TORCH,
    "train": (*_TORCH, "e2cnn"),
    "export": (*_TORCH, "onnxscript", "onnxsim"),
    "tensorrt": ("cuda",),
    "jetson": ("pycuda", "cuda"),
    "geo": ("rasterio",),
    "dask": ("distributed", "cryptography"),
    "supervision": ("supervision",),
    "track": ("trackers",),
}
"""The modules that each extra brings. TensorRT itself has several editions, so `engine.tensorrt` looks for it."""

_WARNING_FILTERS = threading.RLock()  # they belong to the process


class DiffdetError(Exception):
    """Bad input or an unsuitable machine. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits in a one-line message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def check_whole(name: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise DiffdetError(f"{name} must be a whole number from {low} to {high}, not {value!r}")


def check_between(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise DiffdetError(f"{name} must be from {low} to {high}, not {value!r}")


@contextmanager
def quietly() -> Iterator[None]:
    """Drop a library's warnings about things that diffdet checks itself."""
    with _WARNING_FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def install_command(extra: str) -> str:
    """pip adds an extra's packages to the installed diffdet, wherever that came from."""
    return f"pip install 'diffdet[{extra}]'"


def require(purpose: str, extra: str) -> None:
    """Refuse, naming the extra to install, unless its modules are present."""
    if missing := [name for name in EXTRAS[extra] if not installed(name)]:
        raise DiffdetError(f"{purpose} needs {', '.join(missing)}; run: {install_command(extra)}")


def installed(module: str) -> bool:
    """Whether a top-level module can be imported, without importing it."""
    return module in sys.modules or find_spec(module) is not None


def plural(count: int, noun: str, several: str | None = None) -> str:
    """Return "1 image" or "2 images". `several` is for a noun that does not just add an s."""
    return f"{count} {noun if count == 1 else several or noun + 's'}"
