"""topk and sort on a GPU: which algorithm takes which sizes, and the last kernel, which writes the results.

| sizes | algorithm | launches |
| --- | --- | --- |
| a small `k` of short rows | *extract* the best that is left, `k` times | 1 |
| a few short rows | *count* the elements that lead each one | 1 |
| any others | sort tiles and merge them, in `sorting` | 2, and more for large inputs |
| of those, a small part of large inputs | first pick the `k` to sort, in `selection` | 5 more for 32-bit keys |

The choice is made on sizes, so it may be left until the run. The kernels that it rules out then have no blocks.
"""

from typing import Any

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import Gpu
from dynvm.hybrid.gpu import WARP, barrier, blocks, shared, shuffle, threads
from dynvm.hybrid.intrinsics import cast, const_range, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int32, int64
from dynvm.ir.graph import Node, Value
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ops.primitive import ScriptOp, operator
from dynvm.ops.sorting import key_type, sort_key
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import warp_and_lane
from dynvm.targets.gpu.division import divided
from dynvm.targets.gpu.radix_select import narrowed
from dynvm.targets.gpu.sorting import MERGERS, merge, merging_blocks, power_of_two, rows_and_length, sort_into_runs

_SHORT = 2048  # elements in a row whose keys fit in shared memory, and that a warp can read again and again
_SMALL_K = 16  # up to which extracting does less work than sorting
_FEW_PAIRS = 1 << 22  # that the device compares in about the time of a launch
_FEW_READS = 512  # of a row's elements in all rounds, up to which extracting is as quick as counting
_MOST_READS = 4096  # likewise, up to which it is as quick as the two launches of a sort
_MANY_ROWS = 1024  # which fill a device with a warp each, so that only the amount of work matters
_EACH = 4  # loads that a thread has in flight while extracting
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
    def shape(self, x: Operand, *table: Operand) -> Shape:
        return x.shape[:-1] + (self.k,), x.shape[:-1] + (self.k,)

    def grid(self, rows: Size, n: Size, table: Any) -> Size:
        extracting = ceildiv(rows * self.lanes, MERGERS)
        counting = rows * ceildiv(sizes.minimum(n, _SHORT), WARP)
        merging = merging_blocks(table[0], self.in_use) if table else 0
        direct = sizes.select(sizes.equal(self.method, _COUNTS), counting, extracting)
        return sizes.select(sizes.equal(self.method, _MERGES), merging, direct) * sizes.minimum(self.k, 1)

    @script
    def kernel(self, x: KernelTensor, *buffers: KernelTensor) -> None:
        (*table, values, indices), (rows, n) = buffers, rows_and_length(x.shape, False)
        given, results = x.reshape(rows, n), (values.reshape(rows, self.k), indices.reshape(rows, self.k))
        for block in blocks(self.grid(rows, n, table)):
            for thread in threads(MERGERS):
                row, rank, index = 0, cast(self.k, int64), 0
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
    def extract(self, x: Any, results: Any, block: Any, thread: Any) -> None:
        """Each round, the lanes of a row look through it for the best of what comes after the last one found."""
        (rows, n), dtype, levels = x.shape, key_type(x.dtype), trailing_zeros(cast(self.lanes, int64))
        row, lanes = block * MERGERS + thread >> levels, cast(self.lanes, int32)
        lane = cast(thread, int32) & lanes - 1
        elements, steps = x[min(row, rows - 1)], n + _EACH * self.lanes - 1 >> levels + trailing_zeros(_EACH)
        last, last_at = cast(dtype.highest, dtype), cast(-1, int32)
        for rank in range(self.k):
            best, best_at = cast(dtype.lowest, dtype), cast(n, int32)
            # Going backwards leaves the first of equal keys. Past the end, the last element is merely seen again.
            for step in range(steps):
                first = cast((steps - step) * _EACH - 1, int32) * lanes + lane
                places = tuple(min(first - each * lanes, cast(n - 1, int32)) for each in const_range(_EACH))
                for at, value in zip(places, tuple(elements[at] for at in places)):
                    key = sort_key(value, self.largest)
                    if (key >= best) & _leads(last, last_at, key, at):
                        best, best_at = key, at
            for level in range(levels):
                partner = warp_and_lane(thread)[1] ^ cast(1 << level, int32)
                key, at = shuffle(best, partner), shuffle(best_at, partner)
                if _leads(key, at, best, best_at):
                    best, best_at = key, at
            if lane == 0 and row < rows:
                _place(x, results, row, rank, best_at)
            last, last_at = best, best_at

    @script
    def count(self, x: Any, block: Any, thread: Any) -> Any:
        """A block ranks 32 elements of a row, one in each lane, and its warps share out the comparisons.

        This gives a thread's row, rank and index. The rank is `k` or more if it has nothing to store.
        """
        n, warps, (warp, lane) = x.shape[1], MERGERS // WARP, warp_and_lane(thread)
        keys, partial = shared((_SHORT,), key_type(x.dtype)), shared((warps, WARP), int32)
        row, group = divided(block, ceildiv(n, WARP))
        index = cast(group, int32) * WARP + lane
        for step in range(_SHORT // MERGERS):
            keys[step * MERGERS + thread] = sort_key(x[row, min(step * MERGERS + thread, n - 1)], self.largest)
        barrier()
        key, rank = keys[index], cast(0, int32)
        for other in range(warp, n, warps):
            rank += cast(_leads(keys[other], cast(other, int32), key, index), int32)
        partial[warp, lane] = rank
        barrier()
        stores = (warp == 0) & (index < n)
        if stores:
            for other in range(1, warps):
                rank += partial[other, lane]
        return row, int(rank) if stores else self.k, int(index)


@script
def _leads(key: Any, index: Any, other_key: Any, other_index: Any) -> Any:
    return (key > other_key) | (key == other_key) & (index < other_index)


@script
def _place(x: Any, results: Any, row: Any, rank: Any, index: Any) -> None:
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
            for thread in threads(MERGERS):
                _, _, rank, _, index = merge(table, n, self.merged, self.in_use, None, (matrix,), block, thread)
                if rank < n:
                    order[rank] = index


def ranked(
    nodes: Replacement, x: Value, k: Size, largest: bool = True, given: tuple[Value, ...] = ()
) -> tuple[Value, ...]:
    """The first `k` of each row, and their indices. Those values are new, unless they are `given`."""
    rows, n = rows_and_length(x.shape, False)
    few = sizes.less_equal(rows * n * n, _FEW_PAIRS)
    hides_rounds = sizes.maximum(sizes.less_equal(k * n, _MOST_READS), sizes.less_equal(_MANY_ROWS, rows))
    extracts = sizes.minimum(sizes.less_equal(k, _SMALL_K), hides_rounds)
    direct = sizes.minimum(sizes.less_equal(n, _SHORT), sizes.maximum(extracts, few))
    counts = sizes.minimum(few, sizes.less(_FEW_READS, k * n))
    method = sizes.select(direct, sizes.select(counts, _COUNTS, _EXTRACTS), _MERGES)
    lanes = power_of_two(ceildiv(n, _EACH), WARP)
    if direct == 1:
        return nodes.add_many(PlaceRanked(k, largest, method, lanes, 1, 0), x, given=given)
    picks, left = narrowed(nodes, x, k, largest, _SHORT)
    table, merged, in_use = sort_into_runs(nodes, x, picks, sizes.select(direct, 0, left), k, largest, False)
    return nodes.add_many(PlaceRanked(k, largest, method, lanes, merged, in_use), x, table, given=given)


def tune_top_k(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    nodes = Replacement(node)
    ranked(nodes, node.inputs[0], node.op.k, node.op.largest, node.outputs)
    return nodes.made


def tune_order_rows(node: Node, constant: list[bool], machine: Gpu) -> list[Node]:
    (x,), nodes = node.inputs, Replacement(node)
    table, merged, in_use = sort_into_runs(nodes, x, (), x.shape[0], x.shape[0], True, True)
    return nodes.finish(PlaceRows(merged, in_use), x, table)
