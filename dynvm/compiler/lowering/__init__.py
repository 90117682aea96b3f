"""From fused nodes to compiled kernels, of which each distinct one is compiled once."""
