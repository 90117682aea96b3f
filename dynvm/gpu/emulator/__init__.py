"""A stand-in for the CUDA driver that runs PTX on the CPU, and reports what a GPU would let pass.

`driver` is the way in. A module goes from `ptx` through `translate` to LLVM IR, one function for each kernel, which
`scheduler` calls for each thread and which calls `checks` for each access to memory. `launch` runs it, and
`traffic` counts what those accesses would cost on a GPU.
"""
