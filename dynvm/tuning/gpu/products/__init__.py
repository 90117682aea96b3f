"""The kernels that multiply matrices on a GPU. `tuning.gpu.matmul` has the operators that use them."""
