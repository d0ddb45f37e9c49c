"""The graphs as ONNX Runtime runs them fastest."""

from collections.abc import Mapping

from ...data.cache import cached
from ..bundle import digest

_WORTH_KEEPING = 32 << 20  # beside the loading of a larger head, importing onnx to edit it costs little


def _edited(head: bytes) -> bytes:
    from .editing import parse, serialise
    from .pooling import use_cpu_form

    model = parse(head)
    use_cpu_form(model)
    return serialise(model)


def for_cpu(graphs: Mapping[str, bytes], keep: bool = False) -> dict[str, bytes]:
    """The backbone, and the head with pooling in the CPU's form.

    With `keep` a small head is cached, since importing onnx would double the time to a first detection.
    """
    head = graphs["head"]
    if keep and len(head) <= _WORTH_KEEPING:
        return {**graphs, "head": cached(f"cpu-heads/{digest(head)}.onnx", lambda: _edited(head))}
    return {**graphs, "head": _edited(head)}
