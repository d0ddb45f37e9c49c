"""The graphs as ONNX Runtime runs them fastest. The rewrites are in `cpu_lowering`, which imports onnx."""

from collections.abc import Mapping
from functools import partial

from ...data.cache import cached
from ..bundle import digest

TABLE = "table"
"""The lowered head's further input: every cell of every feature map, (cells, channels), finest map first."""

_VERSION = 5  # of the lowering: raise it with every change to what `cpu_lowering` writes
_WORTH_KEEPING = 32 << 20  # beside the loading of a larger graph, importing onnx to edit it costs little


def _lowered(name: str, graph: bytes) -> bytes:
    from .cpu_lowering import lower_backbone, lower_head

    return lower_head(graph) if name == "head" else lower_backbone(graph)


def for_cpu(graphs: Mapping[str, bytes], keep: bool = False) -> dict[str, bytes]:
    """The backbone and the head, lowered.

    With `keep` a small graph is cached, since importing onnx would double the time to a first detection.
    """
    lowered = {}
    for name, graph in graphs.items():
        lower = partial(_lowered, name, graph)
        if keep and len(graph) <= _WORTH_KEEPING:
            lowered[name] = cached(f"cpu-graphs/{name}-{_VERSION}-{digest(graph)}.onnx", lower)
        else:
            lowered[name] = lower()
    return lowered
