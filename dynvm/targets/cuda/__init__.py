"""What CUDA adds to `targets.gpu`: attention, 16-bit arithmetic, wide accesses, and planned launches."""
