"""topk and sort on a GPU: blocks sort tiles with a bitonic network, and a few passes merge the runs, many at a time.

Both steps drop whatever falls behind the first `k` of its run. They work in a table of int64, indexed by side, field
(key or index), row and slot. Each tile has `min(k, _SLOTS)` slots, and a merged run starts where its first tile did.
A pass moves the runs to the other side, in place, so that one which a short row does not need costs nothing.
Where `k` is a small part of a long row, only the elements that `selection` picks are sorted.
"""

from typing import Any

from dynvm.hybrid import tensors
from dynvm.hybrid.gpu import barrier, blocks, shared, threads
from dynvm.hybrid.intrinsics import cast, leading_zeros, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, int32, int64
from dynvm.ir.graph import Node, TensorType, Value
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.indexing import TakeAlong
from dynvm.ops.primitive import Access, Primitive, operator
from dynvm.ops.sorting import key_type, sort_key
from dynvm.ops.sources import Reshape
from dynvm.ops.views import Window
from dynvm.tuning.gpu.selection import narrowed
from dynvm.tuning.nodes import Nodes

_SLOTS = 2048  # elements that a block sorts: one tile of a long row, or several short rows
_SORTERS = 512
_MERGERS = 256
_PASSES = 5
_FANS = 8, 32, 256  # runs that a pass merges into one: the first of these that finishes within `_PASSES`


def _rows_and_length(shape: Shape, by_rows: bool) -> Shape:
    return (1, shape[0]) if by_rows else (product(shape[:-1]), shape[-1])


def _first_to_reach(need: Size, reaches: dict[int, int]) -> Size:
    """The first key whose value is at least `need`, or else the last."""
    *others, last = reaches
    chosen: Size = last
    for key in reversed(others):
        chosen = sizes.select(sizes.less_equal(need, reaches[key]), key, chosen)
    return chosen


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


@operator
class SortTiles(Primitive):
    """The table, with each tile in order on side 0. If `by_rows`, the things to sort are the rows of a matrix.

    If `n` is less than the length of a row, a second input has the indices of the `n` elements to sort, in order.
    """

    k: Size
    n: Size
    tile: Size  # a power of two
    largest: bool
    by_rows: bool

    def dtype(self, *inputs: Any) -> DType:
        return int64

    @script
    def shape(self, x: Any, *picks: Any) -> Any:
        rows, n = _rows_and_length(x.shape, self.by_rows)[0], self.n
        kept = min(self.k, _SLOTS)
        slots = n // _SLOTS * kept + min(kept, n % _SLOTS)
        return (1, 2, rows, self.k) if n <= _SLOTS else (2, 2, rows, slots)

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.REPEATED if self.by_rows else Access.ONCE

    @script
    def key(self, x: Any, row: Any, at: Any) -> Any:
        if self.by_rows:
            return sort_key(x[at, 0], False) if x.shape[1] > 0 else cast(0, key_type(x.dtype))
        return sort_key(x.reshape(*_rows_and_length(x.shape, False))[row, at], self.largest)

    @script
    def source(self, x: Any, picks: Any, row: Any, at: Any) -> Any:
        if picks:
            return picks[0][row, at] if self.n < x.shape[-1] else at
        return at

    @script
    def kernel(self, x: Any, *buffers: Any) -> None:
        (*picks, table), rows, n = buffers, _rows_and_length(x.shape, self.by_rows)[0], self.n
        tiles, together, kept = ceildiv(n, _SLOTS), _SLOTS // self.tile, min(self.k, _SLOTS)
        for block in blocks(ceildiv(rows, together) * tiles * min(self.k, 1)):
            for thread in threads(_SORTERS):
                keys, origins = shared((_SLOTS,), key_type(x.dtype)), shared((_SLOTS,), int32)
                top, tile, levels = block // tiles * together, block % tiles, trailing_zeros(cast(self.tile, int64))
                used = cast(min(rows - top, together) * self.tile, int32)
                for slot in range(thread, used, _SORTERS):
                    row, at = top + (slot >> levels), tile * _SLOTS + (cast(slot, int64) & self.tile - 1)
                    keys[slot] = self.key(x, row, self.source(x, picks, row, at)) if at < n else keys.dtype.lowest
                    origins[slot] = cast(slot, int32)
                barrier()
                self.network(x, keys, origins, tile * _SLOTS, used, cast(levels, int32), cast(kept, int32), thread)
                for slot in range(thread, used, _SORTERS):
                    row, rank = top + (slot >> levels), cast(slot, int64) & self.tile - 1
                    if rank < min(kept, n - tile * _SLOTS):
                        table[0, 0, row, tile * kept + rank] = keys[slot]
                        origin = cast(origins[slot], int64) & self.tile - 1
                        table[0, 1, row, tile * kept + rank] = self.source(x, picks, row, tile * _SLOTS + origin)

    @script
    def network(
        self, x: Any, keys: Any, origins: Any, first: Any, used: Any, levels: Any, kept: Any, thread: Any
    ) -> None:
        """Put the best `kept` of every `2**levels` slots at their front, in order.

        Each level merges pairs of runs: one step compares the first with the second reversed, and the others halve
        their stride. Once runs are longer than `kept`, rounded up to a power of two, only their fronts take part.
        """
        needed, one = 32 - leading_zeros(kept - 1), cast(1, int32)
        for stage in range(levels):
            level = cast(stage, int32)
            front = min(level, needed)
            for step in range(front + 1):
                stride = one << front - cast(step, int32)
                share = front if step == 0 else min(level + 1, needed) - 1  # log2 of the comparisons in one merge
                pair = cast(thread, int32)
                while pair < used >> level + 1 << share:
                    base, own = pair >> share << level + 1, pair & (one << share) - 1
                    low = base + own + (own & -stride)
                    high = base + (one << level) + stride - 1 - own if step == 0 else low + stride
                    a, b, from_a, from_b = keys[low], keys[high], origins[low], origins[high]
                    if self.by_rows:
                        swap = _row_leads(x, first + int(from_b), first + int(from_a)) if a == b else b > a
                    else:
                        swap = (b > a) | (b == a) & (from_b < from_a)
                    if swap:
                        keys[low], keys[high], origins[low], origins[high] = b, a, from_b, from_a
                    pair += _SORTERS
                barrier()


@operator
class MergeRuns(Primitive):
    """Merge each `fan` runs into one of `tiles` tiles, or do nothing if that is 0. A second input is the rows sorted.

    An element's new rank is its old one, plus how many lead it in each of the other runs, found by bisection.
    """

    k: Size
    fan: Size
    tiles: Size
    updates_first = True

    @script
    def shape(self, table: Any, *matrix: Any) -> Any:
        return table.shape

    def access(self, position: int, out: TensorType, *inputs: TensorType) -> Access:
        return Access.REPEATED if position else Access.STORED

    @script
    def kernel(self, _: Any, *buffers: Any) -> None:
        *matrix, table = buffers
        rows, slots = table.shape[2:]
        run = self.tiles // self.fan * min(self.k, _SLOTS)
        live, runs = min(run, self.k), ceildiv(slots, max(run, 1))
        for block in blocks(ceildiv(rows * runs * live, _MERGERS)):
            for thread in threads(_MERGERS):
                side = trailing_zeros(cast(self.tiles // self.fan, int64)) // trailing_zeros(cast(self.fan, int64)) & 1
                task = block * _MERGERS + thread
                row, own, rank = task // live // runs, task // live % runs, cast(task % live, int64)
                if row < rows and own * run + rank < slots:
                    keys, indices, first = table[side, 0, row], table[side, 1, row], own - own % self.fan
                    key, index = keys[own * run + rank], indices[own * run + rank]
                    for other in range(first, min(first + self.fan, runs)):
                        start = cast(other * run, int64)
                        low, high = start, start + (0 if other == own else min(live, slots - start, self.k - rank))
                        while low < high:
                            middle = low + high >> 1
                            found = keys[middle]
                            leads = found > key
                            if found == key:
                                leads = _row_leads(matrix[0], indices[middle], index) if matrix else other < own
                            low, high = (middle + 1, high) if leads else (low, middle)
                        rank += low - start
                    if rank < self.k:
                        table[1 - side, 0, row, first * run + rank] = key
                        table[1 - side, 1, row, first * run + rank] = index


@operator
class TakeRanked(TakeAlong):
    """Along the last axis, at indices that need no check. A run with no checks saves a trip to the device."""

    def compute(self, out: TensorType, x: tensors.Tensor, indices: tensors.Tensor) -> Any:
        return lambda *index: x[*index[:-1], indices[index]]


def ranking(nodes: Nodes, x: Value, k: Size, largest: bool = True, by_rows: bool = False) -> Value:
    """The indices of the first `k` in each row, in the shape `(1, 1, rows, k)`."""
    rows, n = _rows_and_length(x.type.shape, by_rows)
    picks, n = ((), n) if by_rows else narrowed(nodes, x, k, largest)
    tile = _first_to_reach(n, {1 << level: 1 << level for level in range(1, _SLOTS.bit_length())})
    table = nodes.add(SortTiles(k, n, tile, largest, by_rows), x, *picks)
    fan = _first_to_reach(n, {fan: _SLOTS * fan**_PASSES for fan in _FANS})
    tiles: Size = 1
    side: Size = 0
    for number in range(_PASSES):
        needed, tiles = sizes.less(tiles * _SLOTS, n), tiles * fan
        if needed != 0:
            # Passes that differ in one opaque size share their kernel.
            table = nodes.add(MergeRuns(k, fan, sizes.select(needed, tiles, 0)), table, *[x] * by_rows)
            side = sizes.select(needed, (number + 1) % 2, side)
    return nodes.add(Window((side, 1, 0, 0), (1, 1, 1, 1), (1, 1, rows, k)), table)


def tune_top_k(node: Node, constant: list[bool], target: Any) -> list[Node]:
    (x,), (values, indices), nodes = node.inputs, node.outputs, Nodes(node)
    nodes.define(indices, Reshape(indices.type.shape), ranking(nodes, x, node.op.k, node.op.largest))
    nodes.define(values, TakeRanked(x.type.ndim - 1), x, indices)
    return nodes.made


def tune_order_rows(node: Node, constant: list[bool], target: Any) -> list[Node]:
    (x,), nodes = node.inputs, Nodes(node)
    order = ranking(nodes, x, x.type.shape[0], by_rows=True)
    return nodes.finish(Reshape(x.type.shape[:1]), order)
