"""Bundles, back ends, the engine builder and the one sampling loop."""

BACKENDS = ("tensorrt", "torch", "onnxruntime", "simulator")
PRECISIONS = ("fp32", "fp16", "int8")
ENSEMBLES = ("all", "last")
