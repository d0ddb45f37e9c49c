"""Deploy diffusion object detectors. Importing this package loads nothing heavy."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import DiffdetError

if TYPE_CHECKING:
    from . import geometry
    from .data.results import Detection, Detections, FrameResult
    from .data.scenes import Scene
    from .data.tracking import Tracker
    from .data.video import Video
    from .engine.detector import Detector
    from .engine.settings import Options

__all__ = [
    "Detection",
    "Detections",
    "Detector",
    "DiffdetError",
    "FrameResult",
    "Options",
    "Scene",
    "Tracker",
    "Video",
    "geometry",
]
_MODULE_OF = {
    "Detection": ".data.results",
    "Detections": ".data.results",
    "Detector": ".engine.detector",
    "FrameResult": ".data.results",
    "Options": ".engine.settings",
    "Scene": ".data.scenes",
    "Tracker": ".data.tracking",
    "Video": ".data.video",
}


def __getattr__(name: str) -> Any:
    """Import a public name at its first use, so that `import diffdet` stays quick."""
    if name == "geometry":
        return importlib.import_module(".geometry", __name__)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name in _MODULE_OF:
        return getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
