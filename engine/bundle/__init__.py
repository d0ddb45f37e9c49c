"""The bundle: a movable folder of graphs, weights and a probe, described by its manifest."""

from .calibration import BundleAtPrecision, Calibration
from .folder import BUILTIN, Bundle, read_checked
from .manifest import GRAPHS, MANIFEST, PROBE, WEIGHTS, Manifest, digest
from .opening import ModelSource, open_model

__all__ = [
    "BUILTIN",
    "GRAPHS",
    "MANIFEST",
    "PROBE",
    "WEIGHTS",
    "Bundle",
    "BundleAtPrecision",
    "Calibration",
    "Manifest",
    "ModelSource",
    "digest",
    "open_model",
    "read_checked",
]  # fmt: skip
