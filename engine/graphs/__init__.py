"""Edits of a bundle's ONNX graphs. Only `plan` and `cpu` may be imported where onnx should stay unloaded."""
