"""Packages a bundle as one ONNX file that holds the whole detector. Nothing here needs PyTorch."""
