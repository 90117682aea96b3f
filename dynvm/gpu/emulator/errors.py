"""How a call to the emulated driver fails."""

import enum

from dynvm.errors import DynvmError


class Result(enum.IntEnum):
    """The values of `CUresult` that the emulator gives."""

    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NOT_INITIALIZED = 3
    CUDA_ERROR_INVALID_DEVICE = 101
    CUDA_ERROR_INVALID_CONTEXT = 201
    CUDA_ERROR_INVALID_PTX = 218
    CUDA_ERROR_INVALID_HANDLE = 400
    CUDA_ERROR_NOT_FOUND = 500
    CUDA_ERROR_ILLEGAL_ADDRESS = 700
    CUDA_ERROR_MISALIGNED_ADDRESS = 716
    CUDA_ERROR_LAUNCH_FAILED = 719
    CUDA_ERROR_UNKNOWN = 999


class DriverError(DynvmError):
    """Leaves the driver as `result`, and its message is what `cuGetErrorString` then says."""

    def __init__(self, result: Result, problem: str) -> None:
        super().__init__(problem)
        self.result = result


class PtxError(DriverError):
    """The PTX is not well formed, or uses something that the emulator does not know."""

    def __init__(self, problem: str) -> None:
        super().__init__(Result.CUDA_ERROR_INVALID_PTX, problem)
