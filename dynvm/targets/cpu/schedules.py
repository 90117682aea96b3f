"""The default CPU schedule for a fused tensor expression, which suits every size."""

from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.indexing import is_divided
from dynvm.te.lower import is_contiguous, own_sweeps
from dynvm.te.nest import Nest

# A lone loop is cut into chunks of so many elements for the threads. That is whole vectors of any width, and enough
# to hide the cost of starting a chunk.
_CHUNK = 1024
# Outer loops that are known to have this many iterations keep the threads busy by themselves.
_FEWEST_TASKS = 64


def default_schedule(tensor: KernelTensor, output: KernelTensor | None = None) -> Nest:
    """One parallel loop outside, and a vectorized loop inside that is as long as it can be without dividing."""
    nest = Nest.row_major(tensor.shape)
    if not nest.axes:
        return nest
    accessed = [tensor] if output is None else [tensor, output]
    nest = _fuse_contiguous(accessed, nest, len(nest.axes) - 1)
    innermost = len(nest.axes) - 1

    reductions = own_sweeps(tensor[nest.index], nest)
    if any(map(is_contiguous, reductions)):
        # The reduction is what gets vectorized, so all the other loops can go to the threads.
        return nest.fuse(0, innermost).parallel(0)
    if innermost == 0:
        if sizes.provably_le(nest.axes[0].extent, _CHUNK):
            return nest.vectorize(0)
        return nest.split(0, _CHUNK).parallel(0).vectorize(1)

    spans_axes = sum(size != 1 for size in tensor.shape[innermost:]) > 1
    nest = _fuse_contiguous(accessed, nest, innermost - 1)
    innermost = len(nest.axes) - 1
    if spans_axes and _may_lack_tasks(nest):
        return nest.split(innermost, _CHUNK).fuse(0, innermost).parallel(0).vectorize(1)
    # Each iteration of a fused loop divides to find its place. Rows may be too short to be worth that, so the loop
    # just outside the innermost stays serial if there are several others.
    last_parallel = innermost - 2 if innermost > 2 else innermost - 1
    nest = nest.fuse(0, last_parallel)
    return nest.parallel(0).vectorize(len(nest.axes) - 1)


def _may_lack_tasks(nest: Nest) -> bool:
    """Whether the innermost loop may be long while the others are few, as for the planes of an image."""
    *outer, inner = (axis.extent for axis in nest.axes)
    return not sizes.provably_le(inner, 8 * _CHUNK) and not sizes.provably_le(_FEWEST_TASKS, sizes.product(outer))


def _fuse_contiguous(tensors: list[KernelTensor], nest: Nest, last: int) -> Nest:
    """Fuse as many loops ending at `last` as leaves the elements' addresses free of divisions."""
    for first in range(last):
        fused = nest.fuse(first, last)
        if not is_divided([tensor[fused.index] for tensor in tensors], fused.axes[first].var):
            return fused
    return nest
