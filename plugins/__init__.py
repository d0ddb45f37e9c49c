"""The CUDA kernels, their NVRTC loader, and the TensorRT plugin."""
