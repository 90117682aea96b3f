"""Describes the GPUs that code is generated for.

One kernel serves every device of its kind, so the figures that only affect speed are those of a typical large GPU. The
thresholds that `targets` derives from them, like its others for GPUs, are estimates that no GPU has confirmed.
"""

import attrs

from dynvm.ir.dtypes import DType, int32, int64

MULTIPROCESSORS = 128  # a round figure: an A100 has 108, and an H100 has 132
# A grid with fewer threads than this leaves such a GPU waiting for memory. It is 16 warps on each multiprocessor.
THREADS_TO_FILL = MULTIPROCESSORS * 512
REGISTERS_PER_MULTIPROCESSOR = 1 << 16  # of 32 bits, shared among the threads that run there
SECTOR_BYTES = 32  # the least that global memory moves
SHARED_MEMORY_BANKS = 32  # each of which serves one word of 32 bits at a time
MOST_CUDA_PARAMETERS = 512  # of 8 bytes, in the 4 KiB that a kernel may take


@attrs.frozen
class Gpu:
    """What a kernel may rely on, on every device of a kind."""

    shared_bytes: int  # that one block may allocate
    widest_atomic: DType
    has_intrinsics: bool  # whether built-in kernels may use `cuda.intrinsics`


@attrs.frozen
class CudaGpu(Gpu):
    """PTX for this compute capability runs on every later one too, since the driver compiles it when it is loaded."""

    shared_bytes: int = 48 << 10  # More than this needs a request to the driver for each kernel.
    widest_atomic: DType = int64
    has_intrinsics: bool = True
    capability: tuple[int, int] = (7, 5)

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)


# The least that the full profile of OpenCL 1.2 promises.
OPENCL_GPU = Gpu(shared_bytes=32 << 10, widest_atomic=int32, has_intrinsics=False)
