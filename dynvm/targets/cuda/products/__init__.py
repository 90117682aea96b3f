"""What CUDA adds to `targets.gpu.products`: operands in the narrow types of tensor cores, and 4-bit weights."""
