"""Finds the first `k` of a long row without sorting it: a radix select, one byte of the `k`th key in each pass.

Keys are unsigned here, and the least comes first. The *prefix* is the bytes of the `k`th key that are known so far. A
row is cut into parts, with a block for each. A pass leaves a *histogram* for each part: among the keys that start with
the prefix, how many have each value of the next byte. After those bins come the number of keys that are less than all
of them, and the prefix itself. Every block of the next launch sums its row's histograms for itself.
"""

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.gpu.machines import THREADS_TO_FILL
from dynvm.hybrid.gpu import WARP, atomic_add, barrier, blocks, shared, shuffle, threads
from dynvm.hybrid.intrinsics import allocate, cast, popcount, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int32, int64, uint32, uint64
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.graph import Value
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.primitive import ScriptOp, operator
from dynvm.ops.sorting import key_type, sort_key
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import (
    LOADS_PER_LANE,
    WARP_TILE,
    bit_if,
    bits_below,
    block_reduce,
    block_scan,
    transpose_bits,
    warp_and_lane,
    warp_reduce,
)
from dynvm.targets.gpu.division import unsigned_divmod
from dynvm.targets.gpu.sorting import merges_at_once

_BINS = 256  # one for each value of a byte. A block has a thread for each.
_LESS = _BINS  # where a histogram counts the keys that are less than the prefix
_PREFIX = _BINS + 1  # where it has the prefix
_BLOCK_TILE = _BINS * LOADS_PER_LANE  # the elements that a block loads at once
_MOST_PARTS = WARP  # since every block reads the histograms of all, with a lane for each
_ENOUGH_BLOCKS = THREADS_TO_FILL // _BINS


def _unsigned(dtype: DType) -> DType:
    return uint32 if key_type(dtype) is int32 else uint64


@script
def _extend_prefix(histograms: KernelTensor, k: Size, part: Integer, thread: Size) -> tuple[Expr, Expr, Expr]:
    """From a row's histograms: the prefix with one more byte, and how many of the first `k` keys start with that.

    The third result is the count in the thread's bin, over the parts before `part`.
    """
    result = shared((2,), int32)
    parts = cast(histograms.shape[0], int32)
    _, lane = warp_and_lane(thread)
    prefix = histograms[0, _PREFIX]
    less = cast(histograms[min(lane, parts - 1), _LESS], int32)
    own = cast(0, int32)
    earlier = cast(0, int32)
    for other in range(_MOST_PARTS):  # A constant count is unrolled, which puts the loads in flight together.
        count = cast(histograms[other, thread], int32) if cast(other, int32) < parts else 0
        earlier = own if cast(other, int32) == cast(part, int32) else earlier
        own += count
    # The `k`th key is in the one bin where the running count reaches `k`.
    less = warp_reduce("add", less if lane < parts else 0, thread) + block_scan(own, thread, _BINS)[0]
    if (less < k) & (k <= less + own):
        result[0], result[1] = cast(thread, int32), cast(k - less, int32)
    barrier()
    return (prefix << 8) | cast(result[0], prefix.dtype), result[1], earlier


@script
def _part_range(n: Size, parts: Size, part: Integer) -> tuple[Integer, Integer]:
    """Where a part of a row of `n` starts and stops. All but the last are whole warp tiles."""
    span = unsigned_divmod(ceildiv(n, WARP_TILE) + parts - 1, parts)[0] * WARP_TILE
    return part * span, min((part + 1) * span, n)


@script
def _load_tile(values: KernelTensor, row: KernelTensor, first: Integer, lane: Expr) -> Integer:
    """Load a lane's `values` of the warp tile at `first`, moved back to end within the row. Gives where it starts.

    No load then needs a condition or arithmetic of its own, and they are all in flight together.
    """
    start = min(cast(first, int64), row.size - WARP_TILE)
    own = start + int(lane)
    for step in range(LOADS_PER_LANE):
        values[step] = row[own + step * WARP]
    return start


@script
def _key(value: Expr, largest: bool) -> Expr:
    """A sort key is signed and the greatest comes first. Flipping all its bits but the sign reverses both."""
    key = sort_key(value, largest)
    return cast(key ^ key.dtype.highest, _unsigned(value.dtype))


@operator
class HistogramKeys(ScriptOp):
    """The histograms for the byte below bit `top`, from those for the byte above if there is one."""

    k: Size
    largest: bool
    parts: Size  # or 0, to do nothing
    top: Size

    def dtype(self, *inputs: HasDType) -> DType:
        return _unsigned(inputs[0].dtype)

    @script
    def shape(self, x: Operand, *earlier: Operand) -> Shape:
        return product(x.shape[:-1]), self.parts, _PREFIX + 1

    @script
    def kernel(self, x: KernelTensor, *tensors: KernelTensor) -> None:
        *earlier, histograms = tensors
        rows = histograms.shape[0]
        n = x.shape[-1]
        dtype = histograms.dtype
        for block in blocks(rows * self.parts):
            for thread in threads(_BINS):
                row, part = unsigned_divmod(block, self.parts)
                bins = shared((_BINS,), int32)
                values = allocate((LOADS_PER_LANE,), x.dtype)
                bins[thread] = 0
                barrier()
                prefix = cast(0, dtype)
                less = cast(0, int32)
                if earlier:
                    previous = earlier[0][row, part]
                    in_bin = cast(previous[thread], int32)
                    less = cast(previous[_LESS], int32) if thread == 0 else less
                    prefix = _extend_prefix(earlier[0][row], self.k, 0, thread)[0]
                    less += in_bin if thread < int(prefix & 255) else 0
                start, stop = _part_range(n, self.parts, part)
                warp, lane = warp_and_lane(thread)
                for first in range(start + int(warp * WARP_TILE), stop, _BLOCK_TILE):
                    # A tile that was moved back begins with elements that are counted already.
                    repeated = cast(first - _load_tile(values, x.reshape(rows, n)[row], first, lane), int32)
                    for step in range(LOADS_PER_LANE):
                        digit = (_key(values[step], self.largest) >> cast(self.top - 8, dtype)) - (prefix << 8)
                        if (cast(step * WARP, int32) >= repeated - lane) & (digit < _BINS):
                            atomic_add(bins, digit, 1)
                less = block_reduce("add", less, thread, _BINS)
                histograms[row, part, thread] = cast(bins[thread], dtype)
                if thread == 0:
                    histograms[row, part, _LESS], histograms[row, part, _PREFIX] = cast(less, dtype), prefix


@operator
class PickKeys(ScriptOp):
    """From the last histograms, the indices of each row's first `k`, rising. Ties go to the lowest indices."""

    k: Size
    largest: bool

    def dtype(self, *inputs: HasDType) -> DType:
        return int64

    @script
    def shape(self, x: Operand, histograms: Operand) -> Shape:
        return histograms.shape[0], self.k * min(histograms.shape[1], 1)

    @script
    def kernel(self, x: KernelTensor, histograms: KernelTensor, picks: KernelTensor) -> None:
        rows, parts, _ = histograms.shape
        n = x.shape[-1]
        for block in blocks(rows * parts):
            for thread in threads(_BINS):
                row, part = unsigned_divmod(block, parts)
                warp, lane = warp_and_lane(thread)
                values = allocate((LOADS_PER_LANE,), x.dtype)
                start, stop = _part_range(n, parts, part)
                # Each tile is loaded a round ahead, or the assembler would have the loads wait for each other.
                first = start + int(warp * WARP_TILE)
                loaded = _load_tile(values, x.reshape(rows, n)[row], first, lane)
                less = int(histograms[row, min(thread, parts - 1), _LESS]) * int(thread < part)
                prefix, ties_wanted, earlier = _extend_prefix(histograms[row], self.k, part, thread)
                # One word counts the keys that are less than the `k`th in its low half, and its equals in the high.
                last = int(prefix & 255)
                passed = less + int(earlier) * (1 if thread < last else int(thread == last) << 32)
                passed = block_reduce("add", passed, thread, _BINS)
                for begin in range(start, stop, _BLOCK_TILE):
                    marks = cast(0, uint32)
                    for step in range(LOADS_PER_LANE):
                        key = _key(values[step], self.largest)
                        marks |= bit_if(key < prefix, step) | bit_if(key == prefix, LOADS_PER_LANE + step)
                    # Each of the first lanes takes 32 neighbouring elements, less any that are not this warp's.
                    marks = transpose_bits(marks, lane)
                    own = loaded + int(lane * WARP)
                    wanted = bits_below(min(stop, loaded + WARP_TILE) - own) & ~bits_below(first - own)
                    first += _BLOCK_TILE
                    if begin + _BLOCK_TILE < stop:
                        loaded = _load_tile(values, x.reshape(rows, n)[row], first, lane)
                    better, equal = marks & wanted, shuffle(marks, lane | LOADS_PER_LANE) & wanted
                    before, added = block_scan(int(popcount(better)) | (int(popcount(equal)) << 32), thread, _BINS)
                    place = cast(passed + before, int32)
                    ties = cast((passed + before) >> 32, int32)
                    bits = better | equal if ties < ties_wanted else better
                    while bits:
                        bit = trailing_zeros(bits)
                        is_tie = cast((equal >> bit) & 1, int32)
                        if not is_tie or ties < ties_wanted:
                            picks[row, place + min(ties, ties_wanted)] = own + int(bit)
                        place = place + 1 - is_tie
                        ties = ties + is_tie
                        bits = bits & (bits - 1)
                    passed += added


def select_candidates(
    nodes: Replacement, x: Value, k: Size, largest: bool, short: int
) -> tuple[tuple[Value, ...], Size]:
    """The picks, unless they are known to be of no use, and how many elements of each row are left to sort.

    Nothing is picked from rows of up to `short` elements, which must be at least a warp tile.
    """
    rows = product(x.shape[:-1])
    n = x.shape[-1]
    is_slow = sizes.minimum(sizes.less(short, n), 1 - merges_at_once(rows, n, k))
    drops_half = sizes.less_equal(2 * k, n)  # With less to drop, the passes are estimated to cost more than they save.
    counts_fit = sizes.less(n, 1 << 31)  # The kernels count in int32.
    pays = sizes.minimum(is_slow, drops_half, sizes.less(0, k), counts_fit)
    if k == n or pays == 0:
        return (), n
    enough = sizes.maximum(_ENOUGH_BLOCKS // sizes.maximum(rows, 1), 1)
    parts = sizes.select(pays, sizes.minimum(ceildiv(n, _BLOCK_TILE), enough, _MOST_PARTS), 0)
    histograms: tuple[Value, ...] = ()
    for top in range(key_type(x.dtype).bits, 0, -8):
        # Passes that differ in one opaque size share their kernel.
        histograms = (nodes.add(HistogramKeys(k, largest, parts, sizes.select(pays, top, 0)), x, *histograms),)
    return (nodes.add(PickKeys(k, largest), x, *histograms),), sizes.select(pays, k, n)
