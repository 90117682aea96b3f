"""Matrix products by cuBLAS.

Only stream capture can put them in a graph, so each one ends the tape. They are large enough for the GPU to stay busy
while the host goes on.
"""

from dynvm.gpu.cuda.blas import CONSTANTS, ELEMENTS, ERRORS
from dynvm.hybrid.intrinsics import allocate
from dynvm.hybrid.native import field_address, native, pointer_into, reinterpret
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import float32, float64
from dynvm.vm.cuda.graphs import submit, submit_directly
from dynvm.vm.cuda.state import Lane
from dynvm.vm.launches import count_launch, note
from dynvm.vm.state import RUNNING, Execution, Product

_FEW_STEPS = 8  # Up to this, launching them costs less than updating a graph that every layer of a model shares.


@script
def _note(call: Execution, status: int) -> None:
    note(call, ERRORS + int(status) if status else 0)


@native
def cuda_multiply(call: Execution, product: Product) -> None:
    lane: Lane = reinterpret(Lane, call.lane)
    cuda, rows, columns, depth = lane.cuda, product.rows, product.columns, product.depth
    if min(product.matrices, rows, columns) == 0:  # A group's member may be empty, and cuBLAS refuses a width of 0.
        return
    if lane.steps > _FEW_STEPS:
        submit(lane)
    submit_directly(lane)
    if not lane.library:
        _note(call, cuda.cublasCreate_v2(field_address(lane, "library")))
        if call.outcome.status == RUNNING:
            _note(call, cuda.cublasSetStream_v2(lane.library, lane.stream))
    if call.outcome.status != RUNNING:
        return
    element = 0
    for dtype, name in ELEMENTS.items():
        element = CONSTANTS[name] if product.dtype == dtype.code else element
    is_double = product.dtype == float64.code
    singles, doubles = pointer_into(allocate((2,), float32)), pointer_into(allocate((2,), float64))
    singles[0], singles[1], doubles[0], doubles[1] = 1.0, 0.0, 1.0, 0.0
    one = reinterpret(int, doubles) if is_double else reinterpret(int, singles)
    zero = one + (8 if is_double else 4)
    result = CONSTANTS["CUDA_R_64F"] if is_double else CONSTANTS["CUDA_R_32F"]
    sums = CONSTANTS["CUBLAS_COMPUTE_64F"] if is_double else CONSTANTS["CUBLAS_COMPUTE_32F"]
    # cuBLAS stores by columns, so it sees each matrix transposed, and is asked for `right @ left`.
    turned = CONSTANTS["CUBLAS_OP_T"] if product.transposed else CONSTANTS["CUBLAS_OP_N"]
    status = cuda.cublasGemmStridedBatchedEx_64(
        *(lane.library, turned, CONSTANTS["CUBLAS_OP_N"], columns, rows, depth, one),
        *(product.right, element, depth if product.transposed else columns, depth * columns),
        *(product.left, element, depth, rows * depth),
        *(zero, product.out, result, columns, rows * columns),
        *(product.matrices, sums, CONSTANTS["CUBLAS_GEMM_DEFAULT"]),
    )
    _note(call, status)
    count_launch(call)
    lane.is_busy = 1
