"""Which GPUs code is generated for."""

import attrs

from dynvm.ir.dtypes import int32, int64


@attrs.frozen
class CudaTarget:
    """PTX for this compute capability runs on every later one too, since the driver compiles it when it is loaded."""

    capability: tuple[int, int] = (7, 5)
    shared_bytes = 48 << 10
    widest_atomic = int64
    has_intrinsics = True  # whether built-in kernels may use `cuda.intrinsics`

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)


@attrs.frozen
class OpenCLTarget:
    """Every device with the full profile of OpenCL 1.2."""

    shared_bytes = 32 << 10
    widest_atomic = int32
    has_intrinsics = False
