"""Runs a bundle. An image goes from `detector` through `tiling` to `sampling`, which drives a back end."""

BACKENDS = ("tensorrt", "torch", "onnxruntime", "simulator")
PRECISIONS = ("fp32", "fp16", "int8")
ENSEMBLES = ("all", "last")
