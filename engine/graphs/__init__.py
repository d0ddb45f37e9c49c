"""Rewrites a bundle's ONNX graphs for each runtime and precision.

Importing onnx is slow, so code that must start quickly imports only `plan` and `cpu`, which do not load it.
"""
