"""The head as a frame runs it: engines, with launches of the RoIAlign kernel between them."""

from dataclasses import dataclass
from typing import Any

from ...plugins.kernels import PoolSpec

PLUGIN, KERNEL, STANDARD = "plugin", "kernel", "standard operators"
"""The routes by which pooling runs beside or inside TensorRT's engines."""


@dataclass(frozen=True)
class Pooling:
    """One launch of the kernel, with the names of the tensors that it reads and writes."""

    spec: PoolSpec
    boxes: str
    maps: tuple[str, ...]
    output: str

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Pooling":
        spec = PoolSpec(**{**fields["spec"], "strides": tuple(fields["spec"]["strides"])})
        return cls(spec, fields["boxes"], tuple(fields["maps"]), fields["output"])
