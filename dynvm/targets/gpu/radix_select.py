"""Finds the first `k` of a long row without sorting it: a radix select, one byte of the `k`th key in each pass.

Keys are unsigned here, and the least comes first. A row is cut into parts, with a block for each. A pass leaves a
*tally* for each part: among the keys that start with the bytes found so far, how many have each value of the next
byte; how many keys are ahead of all those; and the bytes found. Every block of the next launch sums its row's tallies
for itself.
"""

from typing import Any

from dynvm.compiler.rewriting.replacement import Replacement
from dynvm.hybrid.gpu import WARP, atomic_add, barrier, blocks, shared, shuffle, threads
from dynvm.hybrid.intrinsics import allocate, cast, popcount, trailing_zeros
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, HasDType, int32, int64, uint32, uint64
from dynvm.ir.graph import Value
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.ops.primitive import ScriptOp, operator
from dynvm.ops.sorting import key_type, sort_key
from dynvm.shape_funcs.symbolic import Operand
from dynvm.targets.gpu.collectives import (
    MARKS,
    bits_below,
    block_offsets,
    block_reduce,
    mark,
    transposed,
    warp_and_lane,
    warp_reduce,
)
from dynvm.targets.gpu.division import divided
from dynvm.targets.gpu.sorting import merges_at_once

_BINS = 256  # and as many threads
_AHEAD, _FOUND = _BINS, _BINS + 1  # places in a tally
_STRETCH = WARP * MARKS  # elements that a warp loads at once
_ROUND = _BINS * MARKS
_MOST_PARTS = WARP  # since every block reads the tallies of all
_FULL = 256  # blocks, which fill a device


def _unsigned(dtype: DType) -> DType:
    return uint32 if key_type(dtype) is int32 else uint64


@script
def _extend(tallies: Any, k: Any, part: Any, thread: Any) -> Any:
    """From a row's tallies: the bytes found with one more, and how many of the `k` have them all.

    The third result is the count in the thread's bin, over the parts before `part`.
    """
    parts, (_, lane), result = cast(tallies.shape[0], int32), warp_and_lane(thread), shared((2,), int32)
    found, ahead = tallies[0, _FOUND], cast(tallies[min(lane, parts - 1), _AHEAD], int32)
    own, earlier = cast(0, int32), cast(0, int32)
    for other in range(_MOST_PARTS):  # A constant count is unrolled, which puts the loads in flight together.
        count = cast(tallies[other, thread], int32) if cast(other, int32) < parts else 0
        earlier = own if cast(other, int32) == cast(part, int32) else earlier
        own += count
    ahead = warp_reduce("add", ahead if lane < parts else 0, thread) + block_offsets(own, thread, _BINS)[0]
    if (ahead < k) & (k <= ahead + own):
        result[0], result[1] = cast(thread, int32), cast(k - ahead, int32)
    barrier()
    return found << 8 | cast(result[0], found.dtype), result[1], earlier


@script
def _limits(n: Any, parts: Any, part: Any) -> Any:
    span = divided(ceildiv(n, _STRETCH) + parts - 1, parts)[0] * _STRETCH
    return part * span, min((part + 1) * span, n)


@script
def _load(values: Any, row: Any, first: Any, lane: Any) -> Any:
    """A lane's elements of the stretch at `first`. Gives where that starts, as it is moved back to end within the row.

    No load then needs a condition or arithmetic of its own, and they are all in flight together.
    """
    start = min(cast(first, int64), row.size - _STRETCH)
    own = start + int(lane)
    for step in range(MARKS):
        values[step] = row[own + step * WARP]
    return start


@script
def _key(value: Any, largest: bool) -> Any:
    key = sort_key(value, largest)
    return cast(key ^ key.dtype.highest, _unsigned(value.dtype))


@operator
class TallyKeys(ScriptOp):
    """The tallies for the byte below bit `top`, from those for the byte above if there is one."""

    k: Size
    largest: bool
    parts: Size  # or 0, to do nothing
    top: Size

    def dtype(self, *inputs: HasDType) -> DType:
        return _unsigned(inputs[0].dtype)

    @script
    def shape(self, x: Operand, *earlier: Operand) -> Shape:
        return product(x.shape[:-1]), self.parts, _FOUND + 1

    @script
    def kernel(self, x: KernelTensor, *tensors: KernelTensor) -> None:
        *earlier, tallies = tensors
        rows, n, dtype = tallies.shape[0], x.shape[-1], tallies.dtype
        for block in blocks(rows * self.parts):
            for thread in threads(_BINS):
                row, part = divided(block, self.parts)
                bins, values = shared((_BINS,), int32), allocate((MARKS,), x.dtype)
                bins[thread] = 0
                barrier()
                found, ahead = cast(0, dtype), cast(0, int32)
                if earlier:
                    own = earlier[0][row, part]
                    in_bin, ahead = cast(own[thread], int32), cast(own[_AHEAD], int32) if thread == 0 else ahead
                    found = _extend(earlier[0][row], self.k, 0, thread)[0]
                    ahead += in_bin if thread < int(found & 255) else 0
                (start, stop), (warp, lane) = _limits(n, self.parts, part), warp_and_lane(thread)
                for first in range(start + int(warp * _STRETCH), stop, _ROUND):
                    repeated = cast(first - _load(values, x.reshape(rows, n)[row], first, lane), int32)
                    for step in range(MARKS):
                        digit = (_key(values[step], self.largest) >> cast(self.top - 8, dtype)) - (found << 8)
                        if (cast(step * WARP, int32) >= repeated - lane) & (digit < _BINS):
                            atomic_add(bins, digit, 1)
                ahead = block_reduce("add", ahead, thread, _BINS)
                tallies[row, part, thread] = cast(bins[thread], dtype)
                if thread == 0:
                    tallies[row, part, _AHEAD], tallies[row, part, _FOUND] = cast(ahead, dtype), found


@operator
class PickKeys(ScriptOp):
    """From the last tallies, the indices of each row's first `k`, rising. Of those equal to the last, the lowest."""

    k: Size
    largest: bool

    def dtype(self, *inputs: HasDType) -> DType:
        return int64

    @script
    def shape(self, x: Operand, tallies: Operand) -> Shape:
        return tallies.shape[0], self.k * min(tallies.shape[1], 1)

    @script
    def kernel(self, x: KernelTensor, tallies: KernelTensor, picks: KernelTensor) -> None:
        (rows, parts, _), n = tallies.shape, x.shape[-1]
        for block in blocks(rows * parts):
            for thread in threads(_BINS):
                (row, part), (warp, lane) = divided(block, parts), warp_and_lane(thread)
                (start, stop), values = _limits(n, parts, part), allocate((MARKS,), x.dtype)
                # Each stretch is loaded a round ahead, or the assembler would have the loads wait for each other.
                first = start + int(warp * _STRETCH)
                loaded = _load(values, x.reshape(rows, n)[row], first, lane)
                ahead = int(tallies[row, min(thread, parts - 1), _AHEAD]) * int(thread < part)
                found, room, earlier = _extend(tallies[row], self.k, part, thread)
                # One word counts the keys that are ahead of the `k`th in its low half, and its equals in the high.
                last = int(found & 255)
                passed = ahead + int(earlier) * (1 if thread < last else int(thread == last) << 32)
                passed = block_reduce("add", passed, thread, _BINS)
                for begin in range(start, stop, _ROUND):
                    marks = cast(0, uint32)
                    for step in range(MARKS):
                        key = _key(values[step], self.largest)
                        marks |= mark(key < found, step) | mark(key == found, MARKS + step)
                    # Each of the first lanes takes 32 neighbouring elements, less any that are not this warp's.
                    marks, own = transposed(marks, lane), loaded + int(lane * WARP)
                    wanted = bits_below(min(stop, loaded + _STRETCH) - own) & ~bits_below(first - own)
                    first += _ROUND
                    if begin + _ROUND < stop:
                        loaded = _load(values, x.reshape(rows, n)[row], first, lane)
                    better, equal = marks & wanted, shuffle(marks, lane | MARKS) & wanted
                    before, added = block_offsets(int(popcount(better)) | int(popcount(equal)) << 32, thread, _BINS)
                    place, ties = cast(passed + before, int32), cast(passed + before >> 32, int32)
                    bits = better | equal if ties < room else better
                    while bits:
                        bit = trailing_zeros(bits)
                        is_tie = cast(equal >> bit & 1, int32)
                        if not is_tie or ties < room:
                            picks[row, place + min(ties, room)] = own + int(bit)
                        place, ties, bits = place + 1 - is_tie, ties + is_tie, bits & bits - 1
                    passed += added


def narrowed(nodes: Replacement, x: Value, k: Size, largest: bool, short: int) -> tuple[tuple[Value, ...], Size]:
    """The picks, unless they are known to be of no use, and how many elements of each row are left to sort.

    Nothing is picked from rows of up to `short` elements, which must be at least a stretch.
    """
    rows, n = product(x.shape[:-1]), x.shape[-1]
    is_slow = sizes.minimum(sizes.less(short, n), 1 - merges_at_once(rows, n, k))
    pays = sizes.minimum(is_slow, sizes.less_equal(2 * k, n), sizes.less(0, k), sizes.less(n, 1 << 31))
    if k == n or pays == 0:
        return (), n
    enough = sizes.maximum(_FULL // sizes.maximum(rows, 1), 1)
    parts = sizes.select(pays, sizes.minimum(ceildiv(n, _ROUND), enough, _MOST_PARTS), 0)
    tallies: tuple[Value, ...] = ()
    for top in range(key_type(x.dtype).bits, 0, -8):
        # Passes that differ in one opaque size share their kernel.
        tallies = (nodes.add(TallyKeys(k, largest, parts, sizes.select(pays, top, 0)), x, *tallies),)
    return (nodes.add(PickKeys(k, largest), x, *tallies),), sizes.select(pays, k, n)
