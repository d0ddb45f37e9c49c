"""Removes the copies that put the backbone's feature maps in channels-last order.

ONNX's convolutions are channels-first, so the backbone ends in a Transpose for each map. TensorRT's convolutions
write channels-last memory already, yet it runs each Transpose as a copy. An output that keeps its channels-first
dimensions, and is declared to be channels-last in memory, holds the same bytes without the copy.
"""

import onnx_ir as ir

from .editing import FLOAT, HALF, inputs_of, name_of

_TO_CHANNELS_LAST = (0, 2, 3, 1)
_HALF_VECTOR = 8  # TensorRT's channels-last format for FP16 pads the channels to a multiple of this


def _channels_first_source(output: ir.Value) -> ir.Value | None:
    """Return the map that this output is a channels-last copy of, if that map can replace it."""
    transpose = output.producer()
    if transpose is None or transpose.op_type != "Transpose" or output.uses() or output.shape is None:
        return None
    if tuple(transpose.attributes.get_ints("perm", ())) != _TO_CHANNELS_LAST:
        return None
    (source,) = inputs_of(transpose)
    if source.producer() is None or source.is_graph_output():
        return None
    channels = output.shape[3]
    unpadded_half = output.dtype == HALF and isinstance(channels, int) and channels % _HALF_VECTOR == 0
    return source if output.dtype == FLOAT or unpadded_half else None


def drop_output_transposes(model: ir.Model) -> set[str]:
    """Make the maps channels-first outputs, in place, and return their names.

    The caller must tell TensorRT to store those outputs channels-last.
    """
    graph, names = model.graph, set()
    for index, output in enumerate(graph.outputs):
        source, transpose = _channels_first_source(output), output.producer()
        if source is not None and transpose is not None:
            graph.outputs[index] = source
            graph.remove(transpose, safe=True)
            source.name = name_of(output)
            names.add(source.name)
    return names
