"""Sorting on a GPU: blocks sort tiles into *runs*, and a few passes merge the runs, many at a time.

Every merge finds an element's new rank as its old one plus its *leaders*, the elements of the other runs that come
before it, which it counts by bisection. Whatever falls behind the first `k` of its run is dropped.

The runs lie in a table of int64, indexed by side, field (key or index), row and slot. Each tile has `min(k, TILE)`
slots, the last one is padded with keys that lose to all, and a merged run starts where its first tile did. A pass
moves the runs to the other side, in place, so that one which a short row does not need costs nothing.

The things to sort are the elements of each row, or else the rows of one `matrix`, which is given in a tuple that is
empty otherwise. A row's key is that of its first element, and equal keys are settled by reading the matrix.
"""

from typing import Any

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.hybrid.gpu import barrier, blocks, shared, threads
from dynvm.hybrid.intrinsics import cast, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int32, int64
from dynvm.ir.graph import TensorType, Value
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.sorting import key_type, sort_key
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.division import divided

TILE = 512  # elements that a block sorts, with a thread for each: part of a long row, or several short rows
MERGERS = 512  # threads in a block that merges
_FULL = 256  # such blocks, which fill a device
_FAN = 8  # runs that a pass merges into one
_LAST_FAN = 16  # runs that are left to the last merge, since one more pass would save little
_PASSES = 6  # before the last merge, which are enough for rows of 2**31 elements
_QUICK = 1 << 21  # bisections, which take about as long as the few launches that would avoid them


def rows_and_length(shape: Shape, by_rows: bool) -> Shape:
    return (1, shape[0]) if by_rows else (product(shape[:-1]), shape[-1])


def power_of_two(need: Size, most: int) -> Size:
    """The least that reaches `need`, but no more than `most`."""
    chosen: Size = most
    for level in reversed(range(most.bit_length() - 1)):
        chosen = sizes.select(sizes.less_equal(need, 1 << level), 1 << level, chosen)
    return chosen


def merges_at_once(rows: Size, n: Size, k: Size) -> Size:
    """Whether it is quick for each element of the sorted tiles to bisect all the others of its row."""
    tiles = ceildiv(n, TILE)
    # With fewer than 32 elements in a run, the time goes to waiting for each run in turn.
    return sizes.less_equal(rows * tiles * tiles * sizes.maximum(sizes.minimum(k, TILE), 32), _QUICK)


@script
def _row_leads(rows: Any, a: Any, b: Any) -> Any:
    """Whether row `a` comes before row `b` in dictionary order. Equal rows go by index, and padding comes last."""
    leads = a < b
    for column in range(rows.shape[1] if max(a, b) < rows.shape[0] else 0):
        own, other = sort_key(rows[a, column]), sort_key(rows[b, column])
        if own != other:
            leads = own < other
            break
    return leads


@script
def _leaders(keys: Any, indices: Any, start: Any, length: Any, key: Any, index: Any, earlier: Any, matrix: Any) -> Any:
    """How many of a run lead the element with `key` and `index`. Equal ones do if the run is `earlier` than its own.

    The number of steps depends on the length alone, so the threads of a warp stay together.
    """
    passed = start
    while length > 0:
        half = length + 1 >> 1
        found = keys[passed + half - 1]
        leads = (found > key) | (found == key) & earlier
        if matrix and found == key:
            leads = _row_leads(matrix[0], indices[passed + half - 1], index)
        passed = passed + half if leads else passed
        length >>= 1
    return passed - start


@operator
class SortTiles(ScriptOp):
    """The table, with each tile in order on side 0. If `by_rows`, the input is a matrix whose rows are to be sorted.

    If `n` is less than the length of a row, a second input has the indices of the `n` elements to sort, in order.
    """

    k: Size
    n: Size  # or 0, to do nothing
    tile: Size  # a power of two: `TILE`, or less if that holds a whole row
    sides: Size
    largest: bool
    by_rows: bool

    def dtype(self, *inputs: HasDType) -> DType:
        return int64

    @script
    def shape(self, x: Operand, *picks: Operand) -> Shape:
        return self.sides, 2, rows_and_length(x.shape, self.by_rows)[0], ceildiv(self.n, TILE) * min(self.k, TILE)

    @script
    def key(self, x: Any, row: Any, at: Any) -> Any:
        if self.by_rows:
            return sort_key(x[at, 0], False) if x.shape[1] > 0 else cast(0, key_type(x.dtype))
        return sort_key(x.reshape(*rows_and_length(x.shape, False))[row, at], self.largest)

    @script
    def kernel(self, x: KernelTensor, *buffers: KernelTensor) -> None:
        (*picks, table), matrix = buffers, (x,) if self.by_rows else ()
        rows, tiles, kept = table.shape[2], ceildiv(self.n, TILE), min(self.k, TILE)
        for block in blocks(ceildiv(rows * self.tile, TILE) * tiles * min(self.k, 1)):
            for thread in threads(TILE):
                keys = shared((2, TILE), key_type(x.dtype))
                indices = shared((2, TILE), int64) if matrix else keys
                levels, slot = trailing_zeros(cast(self.tile, int64)), cast(thread, int32)
                group, tile = divided(block, tiles)
                row = group * TILE + thread >> levels
                index, key = tile * TILE + (cast(thread, int64) & self.tile - 1), cast(keys.dtype.lowest, keys.dtype)
                if row < rows and index < self.n:
                    if picks and self.n < x.shape[-1]:
                        index = picks[0][row, index]
                    key = self.key(x, row, index)
                # A thread keeps its element, and posts it at its rank so far. Levels use the two sides in turn.
                rank, most = cast(0, int32), cast(kept, int32)
                for level in range(levels):
                    run, side = cast(1, int32) << cast(level, int32), cast(level, int64) & 1
                    start = slot & -run
                    if rank < most:
                        keys[side, start + rank] = key
                        if matrix:
                            indices[side, start + rank] = index
                    barrier()
                    if rank < most:
                        other, length = start ^ run, min(run, most)
                        rank += _leaders(keys[side], indices[side], other, length, key, index, other < start, matrix)
                if row < rows and rank < most:
                    table[0, 0, row, tile * kept + rank], table[0, 1, row, tile * kept + rank] = key, index


def _slots_in_use(table: TensorType, k: Size, merged: Size) -> Size:
    """Of each row, when its runs have `merged` tiles. Only the first `k` slots of a run are."""
    slots, apart = table.shape[3], sizes.maximum(merged * sizes.minimum(k, TILE), 1)
    return sizes.minimum(ceildiv(slots, apart) * k, slots)


def merging_blocks(table: Any, in_use: Size) -> Size:
    """As many as fill the device, with from 8 elements each to one for every thread."""
    elements = table.shape[2] * in_use
    return sizes.maximum(sizes.minimum(ceildiv(elements, 8), _FULL), ceildiv(elements, MERGERS))


@script
def merge(table: Any, k: Any, merged: Any, in_use: Any, fan: Any, matrix: Any, block: Any, thread: Any) -> Any:
    """Merge each `fan` runs, or all if that is None. Gives a thread's row, new run's start, rank there, key and index.

    The rank is `k` or more if the thread has nothing to store. Where a block has fewer elements than threads, a team
    shares out the runs that an element must bisect. Neighbouring threads have neighbouring elements, and read alike.
    """
    (rows, slots), side, partial = table.shape[2:], side_of(merged), shared((MERGERS,), int64)
    apart, grid = cast(merged * min(k, TILE), int64), cast(merging_blocks(table, in_use), int64)
    used, span = min(apart, k), divided(grid + rows * in_use - 1, grid)[0]
    team, (member, place) = divided(MERGERS, span)[0], divided(thread, span)
    row, task = divided(block * span + place, in_use)
    own, rank = divided(task, used)
    first = 0 if fan is None else (own & -fan) * apart
    stop, key, index, leaders = slots if fan is None else min(first + fan * apart, slots), 0, 0, 0
    is_real = (row < rows) & (member < team)
    if is_real:
        keys, indices, home, other = table[side, 0, row], table[side, 1, row], own * apart, first + member * apart
        key, index = keys[home + rank], indices[home + rank]
        while (other < stop) & (rank + leaders < k):
            length = 0 if other == home else min(slots - other, used)
            leaders += _leaders(keys, indices, other, length, key, index, other < home, matrix)
            other += team * apart
    partial[thread] = leaders
    barrier()
    stores = is_real & (member == 0)
    for helper in range(team if stores else 0):
        rank += partial[thread + helper * span]
    return row, first, rank if stores else k, key, index


@script
def side_of(merged: Any) -> Any:
    """Where the runs of `merged` tiles lie."""
    return divided(trailing_zeros(cast(merged, int64)), trailing_zeros(_FAN))[0] & 1


@operator
class MergeRuns(ScriptOp):
    """One pass, over runs of `merged` tiles. A second input is the matrix."""

    k: Size
    merged: Size
    in_use: Size  # slots in a row, or 0 to do nothing
    updates_first = True

    @script
    def shape(self, table: Operand, *matrix: Operand) -> Shape:
        return table.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.REPEATED if position else Access.STORED

    @script
    def kernel(self, _: KernelTensor, *buffers: KernelTensor) -> None:
        *matrix, table = buffers
        for block in blocks(merging_blocks(table, self.in_use)):
            for thread in threads(MERGERS):
                row, start, rank, key, index = merge(
                    table, self.k, self.merged, self.in_use, _FAN, matrix, block, thread
                )
                if rank < self.k:
                    fields = table[1 - side_of(self.merged)]
                    fields[0, row, start + rank], fields[1, row, start + rank] = key, index


def sort_into_runs(
    nodes: Replacement, x: Value, picks: tuple[Value, ...], n: Size, k: Size, largest: bool, by_rows: bool
) -> tuple[Value, Size, Size]:
    """A table that is ready for its last merge, how many tiles are in each run, and how many slots of a row in use."""
    slow = 1 - merges_at_once(rows_and_length(x.shape, by_rows)[0], n, k)
    needs = [sizes.minimum(slow, sizes.less(TILE * _LAST_FAN * _FAN**number, n)) for number in range(_PASSES)]
    table = nodes.add(SortTiles(k, n, power_of_two(n, TILE), 1 + needs[0], largest, by_rows), x, *picks)
    merged: Size = 1
    for number, needed in enumerate(needs):
        if needed != 0:
            # Passes that differ in opaque sizes alone share their kernel.
            in_use = sizes.select(needed, _slots_in_use(table.type, k, _FAN**number), 0)
            table = nodes.add(MergeRuns(k, sizes.select(needed, _FAN**number, -1), in_use), table, *[x] * by_rows)
            merged = sizes.select(needed, _FAN ** (number + 1), merged)
    return table, merged, _slots_in_use(table.type, k, merged)
