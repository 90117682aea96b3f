"""The default CPU schedule for a fused tensor expression, which suits every size."""

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.indexing import is_divided
from dynvm.te.lower import is_contiguous, own_sweeps
from dynvm.te.nest import Nest

_CHUNK = 1024  # elements, into which a lone loop is cut for the threads


def default_schedule(tensor: KernelTensor, output: KernelTensor | None = None) -> Nest:
    """One parallel loop outside, and a vectorized loop inside that is as long as it can be without dividing."""
    nest, both = Nest.row_major(tensor.shape), [tensor, output or tensor]
    if not nest.axes:
        return nest
    nest = _longest_run(both, nest, len(nest.axes) - 1)
    last = len(nest.axes) - 1
    if any(map(is_contiguous, own_sweeps(tensor[nest.index], nest))):
        return nest.fuse(0, last).parallel(0)  # the reduction is what gets vectorized
    if last == 0:
        if sizes.provably_le(nest.axes[0].extent, _CHUNK):
            return nest.vectorize(0)
        return nest.split(0, _CHUNK).parallel(0).vectorize(1)
    nest = _longest_run(both, nest, last - 1)
    last = len(nest.axes) - 1
    nest = nest.fuse(0, last - 2 if last > 2 else last - 1)  # short rows are not worth a division each
    return nest.parallel(0).vectorize(len(nest.axes) - 1)


def _longest_run(tensors: list[KernelTensor], nest: Nest, last: int) -> Nest:
    """Fuse as many loops ending at `last` as the elements' addresses allow."""
    for first in range(last):
        fused = nest.fuse(first, last)
        if not is_divided([tensor[fused.index] for tensor in tensors], fused.axes[first].var):
            return fused
    return nest
