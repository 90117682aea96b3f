"""Describes the GPUs that code is generated for."""

import attrs

from dynvm.ir.dtypes import DType, int32, int64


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
