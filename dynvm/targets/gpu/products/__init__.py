"""The kernels that multiply matrices on a GPU. `targets.gpu.matmul` has the operators that use them."""
