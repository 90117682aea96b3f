"""The structs of the CUDA device, and those that it passes to the driver."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from dynvm.ir.structs import Int32, Pointer, Struct
from dynvm.vm.state import Device, Execution, LoadedKernel, Pool

MOST_GRAPHS = 64  # that one lane keeps


class Cuda(Device):
    """One GPU. The functions are the driver's and cuBLAS's, under their own names."""

    context: int
    ordinal: int
    copier: LoadedKernel  # the kernel of `gpu.cuda.copying`
    lanes: Lane  # those that no call is using, the most recently used first
    lanes_lock: int
    stream_name: Any  # the Python strings that name attributes of arrays
    exchange_name: Any
    negation_name: Any
    exchange_label: Any  # the name of the capsule that holds DLPack's functions, as a C string
    cuCtxPushCurrent_v2: Callable[[int], Int32]
    cuCtxPopCurrent_v2: Callable[[Pointer[int]], Int32]
    cuCtxSynchronize: Callable[[], Int32]
    cuMemAlloc_v2: Callable[[Pointer[int], int], Int32]
    cuMemFree_v2: Callable[[int], Int32]
    cuMemHostAlloc: Callable[[Pointer[int], int, Int32], Int32]
    cuMemHostGetDevicePointer_v2: Callable[[Pointer[int], int, Int32], Int32]
    cuMemFreeHost: Callable[[int], Int32]
    cuMemcpyHtoDAsync_v2: Callable[[int, int, int, int], Int32]
    cuMemcpyDtoHAsync_v2: Callable[[int, int, int, int], Int32]
    cuMemsetD8Async: Callable[[int, Int32, int, int], Int32]
    cuLaunchKernel: Callable[[int, Int32, Int32, Int32, Int32, Int32, Int32, Int32, int, Any, Any], Int32]
    cuStreamSynchronize: Callable[[int], Int32]
    cuStreamWaitEvent: Callable[[int, int, Int32], Int32]
    cuEventCreate: Callable[[Pointer[int], Int32], Int32]
    cuEventRecord: Callable[[int, int], Int32]
    cuEventDestroy_v2: Callable[[int], Int32]
    cuGraphCreate: Callable[[Pointer[int], Int32], Int32]
    cuGraphAddKernelNode_v2: Callable[[Pointer[int], int, Pointer[int], int, KernelNode], Int32]
    cuGraphInstantiateWithFlags: Callable[[Pointer[int], int, int], Int32]
    cuGraphExecKernelNodeSetParams_v2: Callable[[int, int, KernelNode], Int32]
    cuGraphLaunch: Callable[[int, int], Int32]
    cuGraphExecDestroy: Callable[[int], Int32]
    cuGraphDestroy: Callable[[int], Int32]
    cublasCreate_v2: Callable[[Pointer[int]], Int32]
    cublasDestroy_v2: Callable[[int], Int32]
    cublasSetStream_v2: Callable[[int, int], Int32]
    cublasGemmStridedBatchedEx_64: Callable[
        [
            int, Int32, Int32, int, int, int, Any,  # the handle, whether A and B are transposed, m, n, k, alpha
            int, Int32, int, int,  # A, its type, and the distances between its columns and its matrices
            int, Int32, int, int,  # B likewise
            Any, int, Int32, int, int,  # beta, and C likewise
            int, Int32, Int32,  # how many matrices, the type of the sums, the algorithm
        ],
        Int32,
    ]  # fmt: skip


class KernelNode(Struct):
    """The driver's CUDA_KERNEL_NODE_PARAMS."""

    func: int
    gridDimX: Int32
    gridDimY: Int32
    gridDimZ: Int32
    blockDimX: Int32
    blockDimY: Int32
    blockDimZ: Int32
    sharedMemBytes: Int32
    kernelParams: Pointer[int]
    extra: int
    kern: int
    ctx: int


class TapedLaunch(Struct):
    """One launch on a tape. The next follows its arguments."""

    serial: int  # of its `LoadedKernel`
    function: int
    threads: int
    blocks: int
    count: int
    arguments: Annotated[Pointer[int], 0]


class CachedGraph(Struct):
    """A sequence of kernels that a lane has seen, and from the second time on its CUDA graph."""

    key: int  # a hash of the kernels' serial numbers
    last_used: int
    definition: int  # the CUgraph, which owns the nodes
    executable: int
    length: int
    tape: Pointer[int]  # the steps as the executable now has them
    nodes: Pointer[int]


class LanePool(Pool):
    lane: Lane


class Lane(Struct):
    """All that one call at a time needs to use one stream. A lane stays with its stream for good.

    Its storage is touched only in that stream's order, so a block can be used again as soon as it is released, even
    though the kernels that read it have yet to run.
    """

    cuda: Cuda
    stream: int
    next: Lane
    call: Execution  # that has it, and is told of the driver's errors
    working: LanePool
    outputs: LanePool  # apart, since the caller keeps them for any time, which would move the other blocks about
    status: int  # where kernels record a failed check
    status_is_clear: int
    is_busy: int  # whether the driver may have work of ours that has not finished
    library: int  # the cuBLAS handle, once one is needed
    # The tape
    tape: Pointer[int]
    length: int  # in words
    steps: int
    last: TapedLaunch
    key: int
    pointers: Pointer[int]  # room for the addresses of one step's arguments
    submissions: int
    graphs: Annotated[Pointer[CachedGraph], MOST_GRAPHS]
    # Host memory that kernels can reach, which holds a `Transfer` for each copy since the last wait
    staging: int
    staging_on_device: int
    staging_size: int
    staged: int
    downloads: int


class Transfer(Struct):
    """The head of a copy's place in a lane's staging memory. Its 32 bytes keep the data after it aligned."""

    room: int  # the bytes up to the next
    target: int  # where in the host's memory a download belongs; 0 for an upload
    size: int
    source: int  # on the device, if a download is too large to be staged; else 0
