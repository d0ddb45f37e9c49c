"""Runs TensorRT's FP16 and INT8 graphs on a CPU, to show their accuracy and not their speed.

An engine fuses nodes, so it rounds less often than this does. Some of its kernels also accumulate in FP16,
which this does not show.
"""

from collections.abc import Collection, Mapping

from ..graphs.editing import serialise
from ..graphs.half import round_each_node
from ..graphs.lowering import at_precision
from ..graphs.pooling import use_cpu_form
from .onnxruntime import OnnxRuntimeBackend


def simulate(
    graphs: Mapping[str, bytes], precision: str, fp32_tensors: Mapping[str, Collection[str]]
) -> OnnxRuntimeBackend:
    """Return a back end that rounds as an engine would, given the stored graphs and their FP32 tensors."""
    models = at_precision(graphs, precision, fp32_tensors)
    for model in models.values():
        round_each_node(model)
        use_cpu_form(model)
    return OnnxRuntimeBackend.of({name: serialise(model) for name, model in models.items()}, precision, fuse=False)
