"""What CUDA adds to `targets.gpu`: attention, narrow products, wide accesses, and planned launches."""
