"""Groups a scatter's updates by destination, with a stable counting sort.

Many updates are first partitioned into *buckets* of neighbouring destinations. Each bucket is then sorted by one task,
which writes only its own part of the result.
"""

from dynvm.hybrid.intrinsics import allocate, cast, const_range, leading_zeros, parallel, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, HasDType, int64
from dynvm.ir.exprs import Integer
from dynvm.ir.graph import TensorType
from dynvm.ir.indexing import ravel
from dynvm.ir.sizes import Shape, ceildiv, product
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.cpu.partitioning import CHUNK, FEWEST_PARTITIONED, partition
from dynvm.te.compute import checked_index

_BUCKET_BITS = 6


def _counting(like: KernelTensor) -> KernelTensor:
    return KernelTensor(like.shape, int64, lambda at: at)


@operator
class GroupByDestination(ScriptOp):
    """Gives `starts` and `order`: the updates for destination `d` are `order[starts[d]:starts[d + 1]]`, in turn.

    The last axis of the input addresses a tensor of shape `extents`, as in `ScatterND`. Destinations and updates are
    both numbered in row-major order.
    """

    extents: Shape

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return int64, int64

    @script
    def shape(self, addresses: Operand) -> tuple[Shape, Shape]:
        return (product(self.extents) + 1,), (product(addresses.shape[:-1]),)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.ONCE

    @script
    def kernel(self, addresses: KernelTensor, starts: KernelTensor, order: KernelTensor) -> None:
        count = order.size
        depth = len(self.extents)
        rows = addresses.reshape(count, depth)
        keys = allocate((count,), int64)
        for chunk in parallel(ceildiv(count, CHUNK), cost=CHUNK // 2):
            for step in vectorize(min(CHUNK, count - chunk * CHUNK)):
                at = chunk * CHUNK + step
                address = tuple(checked_index(rows[at, axis], self.extents[axis]) for axis in const_range(depth))
                keys[at] = ravel(address, self.extents)

        destinations = product(self.extents)
        starts[destinations] = count
        if count < FEWEST_PARTITIONED:
            _sort_bucket(keys, _counting(keys), (0, count), (0, destinations), starts, order)
        else:
            _sort_by_buckets(keys, starts, order)


@script
def _sort_by_buckets(keys: KernelTensor, starts: KernelTensor, order: KernelTensor) -> None:
    count = keys.size
    destinations = starts.size - 1
    buckets = 1 << _BUCKET_BITS
    shift = max(int64.bits - leading_zeros(destinations - 1) - _BUCKET_BITS, 0)
    moved = allocate((2, count), int64)
    firsts = allocate((buckets,), int64)
    partition((keys, _counting(keys)), (moved[0], moved[1]), firsts, shift)
    # Only the buckets that have destinations are shared out, so that no thread is left with the empty ones.
    used = ((destinations - 1) >> shift) + 1
    for bucket in parallel(used, cost=(4 * count + destinations) // used):
        last = firsts[bucket + 1] if bucket + 1 < used else count
        span = bucket << shift, min((bucket + 1) << shift, destinations)
        _sort_bucket(moved[0], moved[1], (firsts[bucket], last), span, starts, order)


@script
def _sort_bucket(
    keys: KernelTensor,
    updates: KernelTensor,
    places: tuple[Integer, Integer],
    span: tuple[Integer, Integer],
    starts: KernelTensor,
    order: KernelTensor,
) -> None:
    """Sort the `updates` in the range `places` into the same range of `order`. Their `keys` lie in the range `span`."""
    first, last = places
    low, high = span
    for destination in vectorize(low, high):
        starts[destination] = 0
    for at in range(first, last):
        starts[keys[at]] += 1
    # Each count becomes the end of its segment, and moves back to the start as the segment is filled from behind.
    total = cast(first, int64)
    for destination in range(low, high):
        total += starts[destination]
        starts[destination] = total
    for step in range(last - first):
        back = last - 1 - step
        key = keys[back]
        place = starts[key] - 1
        starts[key] = place
        order[place] = updates[back]
