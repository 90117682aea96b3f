"""From a fused function and its kernels to bytecode. Start at `emit`."""
