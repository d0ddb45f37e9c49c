"""The graphs as a CPU runs them fastest. The rewrites are in `cpu_lowering`, which imports onnx."""

from collections.abc import Mapping

from ...data.cache import cached
from ..bundle import digest

TABLE = "table"
"""The lowered head's further input: every cell of every feature map, (cells, channels), finest map first."""

_VERSION = 1  # of the lowering: raise it with every change to what `cpu_lowering` writes
_WORTH_KEEPING = 32 << 20  # beside the loading of a larger graph, importing onnx to edit it costs little


def lowered(kind: str, graph: bytes, keep: bool = False) -> bytes:
    """One graph, after `cpu_lowering`'s function of this `kind`.

    With `keep` a small graph is cached, since importing onnx would double the time to a first detection.
    """

    def lower() -> bytes:
        from .cpu_lowering import LOWERINGS

        return LOWERINGS[kind](graph)

    if keep and len(graph) <= _WORTH_KEEPING:
        return cached(f"cpu-graphs/{kind}-{_VERSION}-{digest(graph)}.onnx", lower)
    return lower()


def for_cpu(graphs: Mapping[str, bytes], keep: bool = False) -> dict[str, bytes]:
    """The backbone and the head for ONNX Runtime."""
    return {name: lowered(name, graph, keep) for name, graph in graphs.items()}
