"""Plans how a fused function's kernels are launched: without waiting, together, or by a library instead."""
