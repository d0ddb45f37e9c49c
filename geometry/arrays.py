"""Lets one formula serve NumPy at run time, PyTorch in training and export, and ONNX in a package."""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array, a PyTorch tensor, or a tensor of an ONNX graph that `export.package` is writing."""


def namespace(array: Array) -> Any:
    """Return the library (NumPy, PyTorch or the ONNX tracer) that `array` belongs to, without importing torch."""
    if isinstance(array, (np.ndarray, np.generic)):  # torch.compile cannot trace `|`
        return np
    return array.tracer if hasattr(array, "tracer") else sys.modules["torch"]


def columns(array: Array) -> list[Array]:
    """Split an array (..., k) into k arrays (...)."""
    return [array[..., i] for i in range(array.shape[-1])]
