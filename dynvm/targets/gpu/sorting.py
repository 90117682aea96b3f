"""Sorting on a GPU: blocks sort tiles into *runs*, and a few passes merge the runs, many at a time.

Every merge finds an element's new rank as its old one plus its *predecessors*, the elements of the other runs that
come before it, counted by binary search. Whatever falls behind the first `k` of its run is dropped.

The runs lie in a table of int64, indexed by side, field (key or index), row and slot. Each tile has `min(k, TILE)`
slots, the last one is padded with keys that lose to all, and a merged run starts where its first tile did. The sides
are a double buffer: a pass moves the runs to the other one, in place, so a pass that a short row skips costs nothing.

The things to sort are the elements of each row, or else the rows of one `matrix`, which is given in a tuple that is
empty otherwise. A row's key is that of its first element, and equal keys are settled by reading the matrix.
"""

from collections.abc import Sequence

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import MULTIPROCESSORS
from dynvm.hybrid.gpu import barrier, blocks, shared, threads
from dynvm.hybrid.intrinsics import cast, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int32, int64
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.graph import TensorType, Value
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.primitive import Access, ScriptOp, operator
from dynvm.ops.sorting import key_type, sort_key
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.division import unsigned_divmod

# The sizes and thresholds are estimates. A block of 512 threads is the largest in which each can have 128 registers.
TILE = 512  # elements that a block sorts, with a thread for each: part of a long row, or several short rows
MERGE_THREADS = 512  # threads in a block that merges
_ENOUGH_BLOCKS = 2 * MULTIPROCESSORS  # of that size, to fill a device
_LEAST_PER_BLOCK = 8  # elements, below which most threads of a merging block would have no run to search
_FAN_IN = 8  # runs that a pass merges into one: more would save launches, but each element searches them all
_LAST_FAN_IN = 16  # runs that are left to the last merge, since one more pass would save little
_PASSES = 6  # before the last merge, which are enough for rows of 2**31 elements
_FEW_SEARCHES = 1 << 21  # binary searches, which take about as long as the few launches that would avoid them
_SHORT_RUN = 32  # elements, with fewer of which the time goes to waiting for each run in turn


def rows_and_length(shape: Shape, by_rows: bool) -> Shape:
    """How many sequences are to be sorted, and their length."""
    return (1, shape[0]) if by_rows else (product(shape[:-1]), shape[-1])


def power_of_two(need: Size, most: int) -> Size:
    """The least that reaches `need`, but no more than `most`."""
    chosen: Size = most
    for level in reversed(range(most.bit_length() - 1)):
        chosen = sizes.select(sizes.less_equal(need, 1 << level), 1 << level, chosen)
    return chosen


def merges_at_once(rows: Size, n: Size, k: Size) -> Size:
    """Whether it is quick for each element of the sorted tiles to search all the other tiles of its row."""
    tiles = ceildiv(n, TILE)
    run = sizes.maximum(sizes.minimum(k, TILE), _SHORT_RUN)
    return sizes.less_equal(rows * tiles * tiles * run, _FEW_SEARCHES)


@script
def _row_precedes(rows: KernelTensor, a: Expr, b: Expr) -> Expr:
    """Whether row `a` comes before row `b` in dictionary order. Equal rows go by index, and padding comes last."""
    precedes = a < b
    for column in range(rows.shape[1] if max(a, b) < rows.shape[0] else 0):
        own = sort_key(rows[a, column])
        other = sort_key(rows[b, column])
        if own != other:
            precedes = own < other
            break
    return precedes


@script
def _count_predecessors(
    keys: KernelTensor,
    indices: KernelTensor,
    start: Expr,
    length: Expr,
    key: Expr,
    index: Expr,
    earlier: Expr,
    matrix: Sequence[KernelTensor],
) -> Expr:
    """How many of a run come before the element with `key` and `index`. Equal ones do if the run is `earlier`.

    The number of steps depends on the length alone, so the threads of a warp stay together.
    """
    passed = start
    while length > 0:
        half = (length + 1) >> 1
        found = keys[passed + half - 1]
        precedes = (found > key) | ((found == key) & earlier)
        if matrix and found == key:
            precedes = _row_precedes(matrix[0], indices[passed + half - 1], index)
        passed = passed + half if precedes else passed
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
    def key(self, x: KernelTensor, row: Expr, at: Expr) -> Expr:
        if self.by_rows:
            return sort_key(x[at, 0], False) if x.shape[1] > 0 else cast(0, key_type(x.dtype))
        return sort_key(x.reshape(*rows_and_length(x.shape, False))[row, at], self.largest)

    @script
    def kernel(self, x: KernelTensor, *buffers: KernelTensor) -> None:
        *picks, table = buffers
        matrix = (x,) if self.by_rows else ()
        rows = table.shape[2]
        tiles = ceildiv(self.n, TILE)
        kept = min(self.k, TILE)
        for block in blocks(ceildiv(rows * self.tile, TILE) * tiles * min(self.k, 1)):
            for thread in threads(TILE):
                keys = shared((2, TILE), key_type(x.dtype))
                indices = shared((2, TILE), int64) if matrix else keys
                levels = trailing_zeros(cast(self.tile, int64))
                slot = cast(thread, int32)
                group, tile = unsigned_divmod(block, tiles)
                row = (group * TILE + thread) >> levels
                index = tile * TILE + (cast(thread, int64) & (self.tile - 1))
                key = cast(keys.dtype.lowest, keys.dtype)
                if row < rows and index < self.n:
                    if picks and self.n < x.shape[-1]:
                        index = picks[0][row, index]
                    key = self.key(x, row, index)
                # Each level merges pairs of runs. A thread keeps its element, and stores its key at its rank so far.
                # The levels use the two sides of shared memory in turn, so that each needs only one barrier.
                rank = cast(0, int32)
                most = cast(kept, int32)
                for level in range(levels):
                    run = cast(1, int32) << cast(level, int32)
                    side = cast(level, int64) & 1
                    start = slot & -run
                    if rank < most:
                        keys[side, start + rank] = key
                        if matrix:
                            indices[side, start + rank] = index
                    barrier()
                    if rank < most:
                        other = start ^ run
                        length = min(run, most)
                        rank += _count_predecessors(
                            keys[side], indices[side], other, length, key, index, other < start, matrix
                        )
                if row < rows and rank < most:
                    table[0, 0, row, tile * kept + rank], table[0, 1, row, tile * kept + rank] = key, index


def _slots_in_use(table: TensorType, k: Size, merged: Size) -> Size:
    """Of each row, when its runs have `merged` tiles. Only the first `k` slots of a run are."""
    slots = table.shape[3]
    run_stride = sizes.maximum(merged * sizes.minimum(k, TILE), 1)
    return sizes.minimum(ceildiv(slots, run_stride) * k, slots)


def merging_blocks(table: KernelTensor, in_use: Size) -> Size:
    """As many as fill the device, with from a few elements each to one for every thread."""
    elements = table.shape[2] * in_use
    return sizes.maximum(
        sizes.minimum(ceildiv(elements, _LEAST_PER_BLOCK), _ENOUGH_BLOCKS), ceildiv(elements, MERGE_THREADS)
    )


@script
def merge(
    table: KernelTensor,
    k: Size,
    merged: Size,
    in_use: Size,
    fan_in: int | None,
    matrix: Sequence[KernelTensor],
    block: Size,
    thread: Size,
) -> tuple[Integer, Integer, Integer, Integer, Integer]:
    """Merge each `fan_in` runs, or all if that is None.

    This gives the row of the thread's element, the start of its new run, its rank there, its key and its index.
    The rank is `k` or more if the thread has nothing to store. Where a block has fewer elements than threads,
    several share out the runs that an element must search. Neighbouring threads have neighbouring elements, and read
    alike.
    """
    partial = shared((MERGE_THREADS,), int64)
    rows, slots = table.shape[2:]
    side = side_of(merged)
    run_stride = cast(merged * min(k, TILE), int64)
    grid = cast(merging_blocks(table, in_use), int64)
    used = min(run_stride, k)
    per_block = unsigned_divmod(grid + rows * in_use - 1, grid)[0]
    threads_each = unsigned_divmod(MERGE_THREADS, per_block)[0]
    member, place = unsigned_divmod(thread, per_block)

    # Find the thread's element, and the slots of the runs that its own is merged with.
    row, task = unsigned_divmod(block * per_block + place, in_use)
    own_run, rank = unsigned_divmod(task, used)
    first = 0 if fan_in is None else (own_run & -fan_in) * run_stride
    stop = slots if fan_in is None else min(first + fan_in * run_stride, slots)
    key = 0
    index = 0
    predecessors = 0
    is_real = (row < rows) & (member < threads_each)
    if is_real:
        keys = table[side, 0, row]
        indices = table[side, 1, row]
        own_start = own_run * run_stride
        other = first + member * run_stride
        key = keys[own_start + rank]
        index = indices[own_start + rank]
        while (other < stop) & (rank + predecessors < k):
            length = 0 if other == own_start else min(slots - other, used)
            predecessors += _count_predecessors(keys, indices, other, length, key, index, other < own_start, matrix)
            other += threads_each * run_stride

    # The first of an element's threads adds up what they all counted.
    partial[thread] = predecessors
    barrier()
    stores = is_real & (member == 0)
    for helper in range(threads_each if stores else 0):
        rank += partial[thread + helper * per_block]
    return row, first, rank if stores else k, key, index


@script
def side_of(merged: Size) -> Expr:
    """Where the runs of `merged` tiles lie."""
    return unsigned_divmod(trailing_zeros(cast(merged, int64)), trailing_zeros(_FAN_IN))[0] & 1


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
            for thread in threads(MERGE_THREADS):
                row, start, rank, key, index = merge(
                    table, self.k, self.merged, self.in_use, _FAN_IN, matrix, block, thread
                )
                if rank < self.k:
                    fields = table[1 - side_of(self.merged)]
                    fields[0, row, start + rank], fields[1, row, start + rank] = key, index


def sort_into_runs(
    nodes: Replacement, x: Value, picks: tuple[Value, ...], n: Size, k: Size, largest: bool, by_rows: bool
) -> tuple[Value, Size, Size]:
    """A table that is ready for its last merge, how many tiles are in each run, and how many slots of a row in use."""
    is_slow = 1 - merges_at_once(rows_and_length(x.shape, by_rows)[0], n, k)
    # A pass is needed while a row has more runs than the last merge takes.
    needs = [sizes.minimum(is_slow, sizes.less(TILE * _LAST_FAN_IN * _FAN_IN**number, n)) for number in range(_PASSES)]
    sides = 1 + needs[0]
    table = nodes.add(SortTiles(k, n, power_of_two(n, TILE), sides, largest, by_rows), x, *picks)
    matrix = (x,) if by_rows else ()
    merged: Size = 1
    for number, needed in enumerate(needs):
        if needed != 0:
            # Passes that differ in opaque sizes alone share their kernel.
            in_use = sizes.select(needed, _slots_in_use(table.tensor_type, k, _FAN_IN**number), 0)
            table = nodes.add(MergeRuns(k, sizes.select(needed, _FAN_IN**number, -1), in_use), table, *matrix)
            merged = sizes.select(needed, _FAN_IN ** (number + 1), merged)
    return table, merged, _slots_in_use(table.tensor_type, k, merged)
