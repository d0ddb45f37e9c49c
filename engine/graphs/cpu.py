"""Lowers and caches the graphs for ONNX Runtime on a CPU. The rewrites are in `cpu_lowering`, which imports onnx."""

from collections.abc import Mapping
from functools import partial

from ...data.cache import cached
from ..bundle import digest

TABLE = "table"
"""The name of the lowered head's extra input: every cell of every feature map, (cells, channels), finest map first."""

_VERSION = 6  # Part of the cache key. Raise it whenever the output of `cpu_lowering` changes.
_MAX_CACHED_BYTES = 32 << 20  # A larger graph takes so long to load that importing onnx adds little.


def _lowered(name: str, graph: bytes) -> bytes:
    from .cpu_lowering import lower_backbone, lower_head

    return lower_head(graph) if name == "head" else lower_backbone(graph)


def for_cpu(graphs: Mapping[str, bytes], keep: bool = False) -> dict[str, bytes]:
    """Return the graphs, by name ("backbone", "head"), in the form that ONNX Runtime runs fastest on a CPU.

    With `keep`, small graphs are cached on disk, since importing onnx would double the time to a first detection.
    """
    lowered = {}
    for name, graph in graphs.items():
        lower = partial(_lowered, name, graph)
        if keep and len(graph) <= _MAX_CACHED_BYTES:
            lowered[name] = cached(f"cpu-graphs/{name}-{_VERSION}-{digest(graph)}.onnx", lower)
        else:
            lowered[name] = lower()
    return lowered
