"""CUDA kernels, their TensorRT plugins and the Python loader."""
