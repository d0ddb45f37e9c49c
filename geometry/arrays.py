"""Lets one formula serve NumPy at run time and PyTorch in training and export."""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array or a PyTorch tensor."""


def namespace(array: Array) -> Any:
    """The library that `array` belongs to. Never imports torch."""
    return np if isinstance(array, (np.ndarray, np.generic)) else sys.modules["torch"]  # torch.compile cannot trace `|`


def columns(array: Array) -> list[Array]:
    """Split the last axis."""
    return [array[..., i] for i in range(array.shape[-1])]
