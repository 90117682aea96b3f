"""The default GPU schedule for a fused tensor expression, which suits every formula and size.

On CUDA, `streaming` and `rows` have faster kernels for most formulas.
"""

from dynvm.gpu.machines import THREADS_TO_FILL
from dynvm.hybrid.gpu import WARP
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.exprs import Const, walk
from dynvm.te.compute import Sweep
from dynvm.te.lower import is_contiguous, own_sweeps
from dynvm.te.nest import Nest

# These are estimates.
_SHORT_ROW = 16  # up to which a warp would be half idle, so each element's thread goes over the row by itself
_ASSUMED_ROW = 512  # the length of a reduction that only the run knows, as of a usual layer or sequence
_TERMS_PER_THREAD = 8  # of a reduction, before more threads are worth what it costs to combine their results
_THREADS = 256  # in the largest block
_ELEMENTS_PER_THREAD = 4  # where they are cheap, to spread the cost of starting a thread


def is_small(tensor: KernelTensor) -> bool:
    """Whether a thread for each element can run at once. The time is then all latency, which is least that way."""
    return sizes.provably_le(tensor.size, THREADS_TO_FILL)


def default_gpu_schedule(tensor: KernelTensor) -> tuple[Nest, int]:
    """The loops, in which neighbouring threads touch neighbouring elements, and how many threads a block has."""
    nest = Nest.row_major(tensor.shape)
    value = tensor[nest.index]
    last = len(nest.axes) - 1
    sweeps = [node for node in walk([value]) if isinstance(node, Sweep)]
    per_element = own_sweeps(value, nest)
    longest = max(map(_length, sweeps), default=0)
    if last < 0:
        return nest, _threads_to_reduce(longest)

    if longest > _SHORT_ROW and any(map(is_contiguous, per_element)):
        # A block takes each element, and its threads share the reduction.
        return nest.fuse(0, last).mark(0, "block"), _threads_to_reduce(longest)
    if longest > _SHORT_ROW and len(per_element) < len(sweeps):
        # A block takes each row, whose elements have a reduction in common.
        rows = nest.fuse(0, last - 1).mark(0, "block") if last > 0 else nest
        return rows.mark(len(rows.axes) - 1, "thread"), _threads_to_reduce(longest)

    threads = WARP if sizes.provably_le(tensor.size, WARP) else _THREADS
    per_thread = 1 if sweeps or is_small(tensor) else _ELEMENTS_PER_THREAD
    chunks = nest.fuse(0, last).split(0, threads * per_thread)
    return chunks.mark(0, "block").mark(1, "thread"), threads


def _length(sweep: Sweep) -> int:
    extent = sweep.args[0]
    return int(extent.value) if isinstance(extent, Const) else _ASSUMED_ROW


def _threads_to_reduce(length: int) -> int:
    for threads in WARP, _THREADS // 2:
        if length <= _TERMS_PER_THREAD * threads:
            return threads
    return _THREADS
