"""Ranges, Q/DQ placement and what must stay in floating point, on ONNX."""

METHODS = ("max", "percentile", "entropy")
