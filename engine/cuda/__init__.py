"""The CUDA driver, device memory, GPU images and captured frames."""
