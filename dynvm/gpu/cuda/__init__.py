"""NVIDIA's GPUs: Numba-CUDA source, its PTX, and the driver."""
