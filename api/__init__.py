"""Deploy diffusion object detectors. Importing this package loads nothing heavy."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import DiffdetError

if TYPE_CHECKING:
    from . import geometry
    from .data.results import Detections
    from .data.scenes import Scene
    from .data.video import Video
    from .engine.detector import Detector
    from .engine.settings import Options

__all__ = ["Detections", "Detector", "DiffdetError", "Options", "Scene", "Video", "geometry"]
_HOMES = {
    "Detections": ".data.results",
    "Detector": ".engine.detector",
    "Options": ".engine.settings",
    "Scene": ".data.scenes",
    "Video": ".data.video",
}


def __getattr__(name: str) -> Any:
    if name == "geometry":
        return importlib.import_module(".geometry", __name__)
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
