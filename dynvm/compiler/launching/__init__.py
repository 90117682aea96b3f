"""Plans how a fused function's kernels are launched on a GPU: without waiting, together, or by a library instead."""
