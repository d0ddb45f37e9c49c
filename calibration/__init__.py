"""Calibrates a bundle's ONNX graphs: INT8 ranges, Q/DQ nodes, and what must stay in floating point."""

METHODS = ("max", "percentile", "entropy")
