"""The head as a frame runs it: engines, with launches of the RoIAlign kernel between them."""

from dataclasses import dataclass
from typing import Any

from ...plugins.kernels import PoolSpec

PLUGIN, KERNEL, STANDARD = "plugin", "kernel", "standard operators"
"""The routes by which pooling runs beside or inside TensorRT's engines."""


@dataclass(frozen=True)
class Filter:
    """What the fused kernel needs beyond pooling: the tensors of the boxes' two matrices, and a stored weight."""

    narrow: str
    widen: str
    parameters: str
    dynamic: int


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
