"""The kernels and the lowering that CUDA and OpenCL share. `target` lists them."""
