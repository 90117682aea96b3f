"""The default GPU schedule for a fused tensor expression, which suits every formula and size.

On CUDA, `streaming` and `rows` have faster kernels for most formulas.
"""

from dynvm.hybrid.gpu import WARP
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.exprs import walk
from dynvm.te.compute import Sweep
from dynvm.te.lower import is_contiguous, own_sweeps
from dynvm.te.nest import Nest

_SHORT_ROW = 16  # up to this, each element's thread goes over the row by itself
_THREADS = 256
_EACH = 4  # elements for one thread, where they are cheap
_SMALL = 1 << 16  # elements, for each of which a GPU can have a thread running at once


def is_small(tensor: KernelTensor) -> bool:
    """Whether the time is all latency, which is least with one element for each thread."""
    return sizes.provably_le(tensor.size, _SMALL)


def default_gpu_schedule(tensor: KernelTensor) -> tuple[Nest, int]:
    """The loops, in which neighbouring threads touch neighbouring elements, and how many threads a block has."""
    nest = Nest.row_major(tensor.shape)
    value, last = tensor[nest.index], len(nest.axes) - 1
    sweeps, own = [node for node in walk([value]) if isinstance(node, Sweep)], own_sweeps(value, nest)
    longest = max((getattr(sweep.args[0], "value", 512) for sweep in sweeps), default=0)
    threads = WARP if longest <= 8 * WARP else 128 if longest <= 1024 else _THREADS
    if last < 0:
        return nest, threads
    if longest > _SHORT_ROW and any(map(is_contiguous, own)):  # a block for each element
        return nest.fuse(0, last).mark(0, "block"), threads
    if longest > _SHORT_ROW and len(own) < len(sweeps):  # a block for each row
        rows = nest.fuse(0, last - 1).mark(0, "block") if last else nest
        return rows.mark(len(rows.axes) - 1, "thread"), threads
    threads = WARP if sizes.provably_le(tensor.size, WARP) else _THREADS
    chunks = nest.fuse(0, last).split(0, threads * (1 if sweeps or is_small(tensor) else _EACH))
    return chunks.mark(0, "block").mark(1, "thread"), threads
