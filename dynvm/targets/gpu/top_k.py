"""topk and sort on a GPU: which algorithm takes which sizes, and the last kernel, which writes the results.

| sizes | algorithm | launches |
| --- | --- | --- |
| a small `k` of short rows | *extract* the best that is left, `k` times | 1 |
| a few short rows | *count* the elements that come before each one | 1 |
| any others | sort tiles and merge them, in `sorting` | 2, and more for large inputs |
| of those, a small part of large inputs | first pick the `k` to sort, in `radix_select` | 5 more for 32-bit keys |

The choice is made on sizes, so it may be left until the run. The kernels that it rules out then have no blocks.
"""

from collections.abc import Sequence

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import MULTIPROCESSORS, Gpu
from dynvm.hybrid.gpu import WARP, barrier, blocks, shared, shuffle, threads
from dynvm.hybrid.intrinsics import cast, const_range, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int32, int64
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.graph import Node, Value
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.primitive import ScriptOp, operator
from dynvm.ops.sorting import TopK, key_type, sort_key
from dynvm.ops.unique import OrderRows
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import warp_and_lane
from dynvm.targets.gpu.division import unsigned_divmod
from dynvm.targets.gpu.radix_select import select_candidates
from dynvm.targets.gpu.sorting import (
    MERGE_THREADS,
    merge,
    merging_blocks,
    power_of_two,
    rows_and_length,
    sort_into_runs,
)

# These are estimates.
_SHORT_ROW = 2048  # elements in a row whose keys fit in shared memory, and that a warp can read again and again
_SMALL_K = 16  # up to which extracting does less work than sorting
_FEW_PAIRS = 1 << 22  # that the device compares in about the time of a launch
_FEW_READS = 512  # of a row's elements in all rounds, up to which extracting is as quick as counting
_MOST_READS = 4096  # likewise, up to which it is as quick as the two launches of a sort
_MANY_ROWS = 8 * MULTIPROCESSORS  # which fill a device with a warp each, so that only the amount of work matters
_AHEAD = 4  # loads that a thread has in flight while extracting, to hide their latency

# The values of `PlaceRanked.method`. They are sizes, since the run may choose.
_EXTRACTS, _COUNTS, _MERGES = range(3)


@operator
class PlaceRanked(ScriptOp):
    """The first `k` of each row, and their indices. A second input is the table of runs, if `method` may need it."""

    k: Size
    largest: bool
    method: Size
    lanes: Size  # that extract from one row: a power of two, up to a warp
    merged: Size  # tiles in each run
    in_use: Size  # slots in a row of the table

    def dtype(self, *inputs: HasDType) -> tuple[DType, ...]:
        return inputs[0].dtype, int64

    @script
    def shape(self, x: Operand, *table: Operand) -> tuple[Shape, Shape]:
        return x.shape[:-1] + (self.k,), x.shape[:-1] + (self.k,)

    def grid(self, rows: Size, n: Size, table: Sequence[KernelTensor]) -> Size:
        extracting = ceildiv(rows * self.lanes, MERGE_THREADS)
        counting = rows * ceildiv(sizes.minimum(n, _SHORT_ROW), WARP)
        merging = merging_blocks(table[0], self.in_use) if table else 0
        in_one_launch = sizes.select(sizes.equal(self.method, _COUNTS), counting, extracting)
        return sizes.select(sizes.equal(self.method, _MERGES), merging, in_one_launch) * sizes.minimum(self.k, 1)

    @script
    def kernel(self, x: KernelTensor, *buffers: KernelTensor) -> None:
        *table, values, indices = buffers
        rows, n = rows_and_length(x.shape, False)
        given = x.reshape(rows, n)
        results = (values.reshape(rows, self.k), indices.reshape(rows, self.k))
        for block in blocks(self.grid(rows, n, table)):
            for thread in threads(MERGE_THREADS):
                row = 0
                rank = cast(self.k, int64)
                index = 0
                if table and self.method == _MERGES:
                    row, _, rank, _, index = merge(table[0], self.k, self.merged, self.in_use, None, (), block, thread)
                elif self.method == _COUNTS:
                    row, rank, index = self.count(given, block, thread)
                elif self.method == _EXTRACTS:
                    self.extract(given, results, block, thread)
                # PoCL miscompiles the kernel if each branch that has a barrier ends in a store of its own.
                if rank < self.k:
                    _place(given, results, row, rank, index)

    @script
    def extract(self, x: KernelTensor, results: tuple[KernelTensor, KernelTensor], block: Size, thread: Size) -> None:
        """Each round, the lanes of a row look through it for the best of what comes after the last one found."""
        rows, n = x.shape
        dtype = key_type(x.dtype)
        levels = trailing_zeros(cast(self.lanes, int64))
        row = (block * MERGE_THREADS + thread) >> levels
        lanes = cast(self.lanes, int32)
        lane = cast(thread, int32) & (lanes - 1)
        elements = x[min(row, rows - 1)]
        steps = (n + _AHEAD * self.lanes - 1) >> (levels + trailing_zeros(_AHEAD))
        last = cast(dtype.highest, dtype)
        last_at = cast(-1, int32)
        for rank in range(self.k):
            best = cast(dtype.lowest, dtype)
            best_at = cast(n, int32)
            # Going backwards leaves the first of equal keys. Past the end, the last element is merely seen again.
            for step in range(steps):
                first = cast((steps - step) * _AHEAD - 1, int32) * lanes + lane
                places = tuple(min(first - each * lanes, cast(n - 1, int32)) for each in const_range(_AHEAD))
                for at, value in zip(places, tuple(elements[at] for at in places)):
                    key = sort_key(value, self.largest)
                    if (key >= best) & _precedes(last, last_at, key, at):
                        best, best_at = key, at
            # The lanes agree on the best by a butterfly of shuffles.
            for level in range(levels):
                partner = warp_and_lane(thread)[1] ^ cast(1 << level, int32)
                key = shuffle(best, partner)
                at = shuffle(best_at, partner)
                if _precedes(key, at, best, best_at):
                    best, best_at = key, at
            if lane == 0 and row < rows:
                _place(x, results, row, rank, best_at)
            last, last_at = best, best_at

    @script
    def count(self, x: KernelTensor, block: Size, thread: Size) -> tuple[Integer, Integer, Integer]:
        """A block ranks 32 elements of a row, one in each lane, and its warps share out the comparisons.

        This gives a thread's row, rank and index. The rank is `k` or more if it has nothing to store.
        """
        n = x.shape[1]
        warps = MERGE_THREADS // WARP
        warp, lane = warp_and_lane(thread)
        keys = shared((_SHORT_ROW,), key_type(x.dtype))
        partial = shared((warps, WARP), int32)
        row, group = unsigned_divmod(block, ceildiv(n, WARP))
        index = cast(group, int32) * WARP + lane
        for step in range(_SHORT_ROW // MERGE_THREADS):
            keys[step * MERGE_THREADS + thread] = sort_key(
                x[row, min(step * MERGE_THREADS + thread, n - 1)], self.largest
            )
        barrier()
        key = keys[index]
        rank = cast(0, int32)
        for other in range(warp, n, warps):
            rank += cast(_precedes(keys[other], cast(other, int32), key, index), int32)
        partial[warp, lane] = rank
        barrier()
        stores = (warp == 0) & (index < n)
        if stores:
            for other in range(1, warps):
                rank += partial[other, lane]
        return row, int(rank) if stores else self.k, int(index)


@script
def _precedes(key: Expr, index: Expr, other_key: Expr, other_index: Expr) -> Expr:
    return (key > other_key) | ((key == other_key) & (index < other_index))


@script
def _place(
    x: KernelTensor, results: tuple[KernelTensor, KernelTensor], row: Integer, rank: Integer, index: Expr
) -> None:
    """The value is read again, since its key has lost the sign of a zero and the bits of a NaN."""
    values, indices = results
    values[row, rank], indices[row, rank] = x[row, index], index


@operator
class PlaceRows(ScriptOp):
    """The order of the rows of a matrix, from the last merge of its table."""

    merged: Size
    in_use: Size

    def dtype(self, *inputs: HasDType) -> DType:
        return int64

    @script
    def shape(self, matrix: Operand, table: Operand) -> Shape:
        return matrix.shape[:1]

    @script
    def kernel(self, matrix: KernelTensor, table: KernelTensor, order: KernelTensor) -> None:
        n = order.size
        for block in blocks(merging_blocks(table, self.in_use)):
            for thread in threads(MERGE_THREADS):
                _, _, rank, _, index = merge(table, n, self.merged, self.in_use, None, (matrix,), block, thread)
                if rank < n:
                    order[rank] = index


def ranked(
    nodes: Replacement, x: Value, k: Size, largest: bool = True, given: tuple[Value, ...] = ()
) -> tuple[Value, ...]:
    """The first `k` of each row, and their indices. Those values are new, unless they are `given`."""
    rows, n = rows_and_length(x.shape, False)
    # Of conditions that are sizes, `minimum` is "and" and `maximum` is "or".
    can_count = sizes.less_equal(rows * n * n, _FEW_PAIRS)
    rounds_are_cheap = sizes.maximum(sizes.less_equal(k * n, _MOST_READS), sizes.less_equal(_MANY_ROWS, rows))
    can_extract = sizes.minimum(sizes.less_equal(k, _SMALL_K), rounds_are_cheap)
    in_one_launch = sizes.minimum(sizes.less_equal(n, _SHORT_ROW), sizes.maximum(can_extract, can_count))
    prefers_counting = sizes.minimum(can_count, sizes.less(_FEW_READS, k * n))
    method = sizes.select(in_one_launch, sizes.select(prefers_counting, _COUNTS, _EXTRACTS), _MERGES)
    lanes = power_of_two(ceildiv(n, _AHEAD), WARP)
    if in_one_launch == 1:
        return nodes.add_many(PlaceRanked(k, largest, method, lanes, 1, 0), x, given=given)
    picks, candidates = select_candidates(nodes, x, k, largest, _SHORT_ROW)
    table, merged, in_use = sort_into_runs(
        nodes, x, picks, sizes.select(in_one_launch, 0, candidates), k, largest, by_rows=False
    )
    return nodes.add_many(PlaceRanked(k, largest, method, lanes, merged, in_use), x, table, given=given)


def tune_top_k(node: Node[TopK], constant: list[bool], machine: Gpu) -> list[Node]:
    nodes = Replacement(node)
    ranked(nodes, node.inputs[0], node.op.k, node.op.largest, node.outputs)
    return nodes.made


def tune_order_rows(node: Node[OrderRows], constant: list[bool], machine: Gpu) -> list[Node]:
    (x,) = node.inputs
    nodes = Replacement(node)
    table, merged, in_use = sort_into_runs(nodes, x, (), x.shape[0], x.shape[0], largest=True, by_rows=True)
    return nodes.finish(PlaceRows(merged, in_use), x, table)
