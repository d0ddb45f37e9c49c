"""From a bundle to one ONNX file that holds the whole detector. Nothing here needs PyTorch."""
