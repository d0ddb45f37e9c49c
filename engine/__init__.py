"""Runs a bundle. An image goes from `detector` through `tiling` to `sampling`, which drives a back end."""

BACKENDS = ("tensorrt", "torch", "onnxruntime", "openvino", "simulator")
ENGINE_PRECISIONS = ("fp32", "fp16", "int8")
"""The precisions at which a TensorRT engine can be built."""
PRECISIONS = (*ENGINE_PRECISIONS, "bf16")
ENSEMBLES = ("all", "last")
