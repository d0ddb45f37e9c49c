"""The one exception that diffdet raises for problems that its user can put right, and helpers for its messages."""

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
"""The modules that each extra brings. TensorRT itself has several editions, so its back end looks for it."""

_WARNING_FILTERS = threading.RLock()  # warning filters are global, so only one thread at a time may change them


class DiffdetError(Exception):
    """Raised for bad input or an unsuitable machine. The message names the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def check_whole(name: str, value: object, low: int, high: int) -> None:
    """Raise `DiffdetError` unless `value` is an integer from `low` to `high`, both included."""
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise DiffdetError(f"{name} must be a whole number from {low} to {high}, not {value!r}")


def check_between(name: str, value: object, low: float, high: float) -> None:
    """Raise `DiffdetError` unless `value` is a number from `low` to `high`, both included."""
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise DiffdetError(f"{name} must be from {low} to {high}, not {value!r}")


@contextmanager
def quietly() -> Iterator[None]:
    """Drop a library's warnings about things that diffdet checks itself."""
    with _WARNING_FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def install_command(extra: str) -> str:
    """Return the command that adds an extra to the installed diffdet, wherever that came from."""
    return f"pip install 'diffdet[{extra}]'"


def missing_modules(extra: str) -> list[str]:
    """Return the modules of an extra that are not installed."""
    return [name for name in EXTRAS[extra] if not installed(name)]


def require(purpose: str, extra: str) -> None:
    """Raise `DiffdetError`, with the command that installs the extra, unless all its modules are present."""
    missing = missing_modules(extra)
    if missing:
        raise DiffdetError(f"{purpose} needs {', '.join(missing)}; run: {install_command(extra)}")


def installed(module: str) -> bool:
    """Return whether a top-level module can be imported, without importing it."""
    return module in sys.modules or find_spec(module) is not None


def plural(count: int, noun: str, several: str | None = None) -> str:
    """Return "1 image" or "2 images". `several` is for a noun that does not just add an s."""
    if count == 1:
        return f"{count} {noun}"
    return f"{count} {several or noun + 's'}"
