"""Pooling's ONNX forms: a portable one, one for TensorRT without `RoiAlign`, and one for a CPU."""
