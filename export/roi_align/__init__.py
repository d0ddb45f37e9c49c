"""Writes RoIAlign in standard ONNX operators: a portable form, one for TensorRT-RTX, and one for a CPU.

Every form takes the feature maps (batch, height, width, channels), the boxes (n, 5) and each box's image (n,).
"""
