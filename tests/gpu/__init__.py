"""The CUDA path, with no GPU."""
