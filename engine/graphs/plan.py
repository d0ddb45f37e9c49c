"""Describes the launches of the RoIAlign kernel that run between the head's engines."""

from dataclasses import dataclass
from typing import Any

from ...plugins.kernels import PoolSpec

PLUGIN, KERNEL, STANDARD = "plugin", "kernel", "standard operators"
"""The routes by which pooling can run: as a plugin in an engine, as a kernel between engines, or as plain ONNX."""


@dataclass(frozen=True)
class Filter:
    """The names of the extra tensors that the kernel reads when it also runs the dynamic filter."""

    narrow: str  # each box's first matrix, (channels, dynamic)
    widen: str  # each box's second matrix, (dynamic, channels)
    parameters: str  # a stored weight with both biases and both norms' scales and shifts
    dynamic: int  # the number of channels between the two matrices


@dataclass(frozen=True)
class Pooling:
    """One launch of the kernel, with the names of the tensors that it reads and writes."""

    spec: PoolSpec
    boxes: str
    maps: tuple[str, ...]
    output: str
    filter: Filter | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Pooling":
        spec = PoolSpec(**{**fields["spec"], "strides": tuple(fields["spec"]["strides"])})
        fused = Filter(**fields["filter"]) if fields["filter"] else None
        return cls(spec, fields["boxes"], tuple(fields["maps"]), fields["output"], fused)
