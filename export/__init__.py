"""Exports a checkpoint as a bundle, and packages a bundle as one ONNX file."""
