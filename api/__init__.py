"""Deploy diffusion object detectors. Importing this package loads nothing heavy."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import DiffdetError

if TYPE_CHECKING:
    from . import geometry
    from .data.results import Detections
    from .engine.detector import Detector

__all__ = ["Detections", "Detector", "DiffdetError", "geometry"]
_HOMES = {"Detections": ".data.results", "Detector": ".engine.detector"}


def __getattr__(name: str) -> Any:
    if name == "geometry":
        return importlib.import_module(".geometry", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
