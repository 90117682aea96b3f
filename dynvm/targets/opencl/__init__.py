"""Any device with OpenCL 1.2, which runs the kernels of `targets.gpu` as they are."""
