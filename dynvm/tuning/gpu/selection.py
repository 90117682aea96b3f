"""Finds the first `k` of a long row without sorting it: a radix select, one byte of the `k`th key in each pass.

A row is cut into parts, with a block for each. A pass leaves a *tally* for each part: among the keys that start with
the bytes found so far, how many have each value of the next byte, from the highest down; how many keys are ahead of
all those; and the bytes found. Every block of the next launch sums its row's tallies for itself.
"""

from typing import Any

from dynvm.hybrid.gpu import atomic_add, barrier, blocks, shared, threads
from dynvm.hybrid.intrinsics import allocate, cast
from dynvm.hybrid.script import script
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, int32, int64
from dynvm.ir.graph import Value
from dynvm.ir.sizes import Size, ceildiv, product
from dynvm.ops.primitive import Primitive, operator
from dynvm.ops.sorting import key_type, sort_key
from dynvm.tuning.gpu.collectives import block_offsets, block_reduce
from dynvm.tuning.nodes import Nodes

_BINS = 256  # and as many threads
_AHEAD, _FOUND = _BINS, _BINS + 1  # places in a tally
_EACH = 8  # loads that a thread has in flight
_ROUND = _BINS * _EACH
_MOST_PARTS = 32
_LONG = 8192  # elements in a row, up to which sorting them all is as quick


@script
def _extend(tallies: Any, k: Any, thread: Any) -> Any:
    """From a row's tallies: the bytes found with one more, that byte's bin, and how many of the `k` have them all."""
    parts, own, ahead, result = tallies.shape[0], 0, 0, shared((2,), int64)
    for first in range(0, parts, _EACH):
        for step in range(_EACH):
            part, real = min(first + step, parts - 1), int(first + step < parts)
            own += tallies[part, thread] * real
            ahead += tallies[part, _AHEAD] * real
    before, _ = block_offsets(own, thread, _BINS)
    if ahead + before < k <= ahead + before + own:
        result[0], result[1] = thread, k - ahead - before
    barrier()
    return tallies[0, _FOUND] << 8 | _BINS - 1 - result[0], result[0], result[1]


@script
def _limits(n: Any, parts: Any, part: Any) -> Any:
    span = ceildiv(n, parts * _ROUND) * _ROUND
    return part * span, min((part + 1) * span, n)


@operator
class TallyKeys(Primitive):
    """The tallies for the byte below bit `top`, from those for the byte above if there is one."""

    k: Size
    largest: bool
    parts: Size  # or 0, to do nothing
    top: Size

    def dtype(self, *inputs: Any) -> DType:
        return int64

    @script
    def shape(self, x: Any, *earlier: Any) -> Any:
        return product(x.shape[:-1]), self.parts, _FOUND + 1

    @script
    def kernel(self, x: Any, *tensors: Any) -> None:
        *earlier, tallies = tensors
        rows, n, dtype = tallies.shape[0], x.shape[-1], key_type(x.dtype)
        for block in blocks(rows * self.parts):
            for thread in threads(_BINS):
                row, part = block // self.parts, block % self.parts
                bins, keys, ahead = shared((_BINS,), int32), allocate((_EACH,), dtype), 0
                bins[thread] = 0
                barrier()
                # Keys are signed: the first pass counts its bins down from 127, and the second allows for that.
                found, highest = 0, _BINS // 2 - 1
                if earlier:
                    found, highest = _extend(earlier[0][row], self.k, thread)[0], _BINS - 1
                    found -= _BINS // 2 * int(self.top == dtype.bits - 8)
                start, stop = _limits(n, self.parts, part)
                for first in range(start + thread, stop, _ROUND):
                    for step in range(_EACH):
                        keys[step] = sort_key(x.reshape(rows, n)[row, min(first + step * _BINS, n - 1)], self.largest)
                    for step in range(_EACH):
                        leading = keys[step] >> cast(self.top - 8, dtype)
                        if first + step * _BINS < stop:
                            prefix = int(leading >> 8) if earlier else found
                            ahead += int(prefix > found)
                            if prefix == found:
                                atomic_add(bins, (found << 8) + highest - int(leading), 1)
                ahead = block_reduce("add", ahead, thread, _BINS)
                tallies[row, part, thread] = bins[thread]
                if thread == 0:
                    tallies[row, part, _AHEAD], tallies[row, part, _FOUND] = ahead, found


@operator
class PickKeys(Primitive):
    """From the last tallies, the indices of each row's first `k`, rising. Of those equal to the last, the lowest."""

    k: Size
    largest: bool

    def dtype(self, *inputs: Any) -> DType:
        return int64

    @script
    def shape(self, x: Any, tallies: Any) -> Any:
        return tallies.shape[0], self.k * min(tallies.shape[1], 1)

    @script
    def kernel(self, x: Any, tallies: Any, picks: Any) -> None:
        (rows, parts, _), n = tallies.shape, x.shape[-1]
        for block in blocks(rows * parts):
            for thread in threads(_BINS):
                row, part = block // parts, block % parts
                found, last, room = _extend(tallies[row], self.k, thread)
                # One word counts the keys that are ahead of the `k`th in its low half, and its equals in the high.
                passed, worth = 0, 1 if thread < last else int(thread == last) << 32
                for first in range(0, part, _EACH):
                    for step in range(_EACH):
                        tally = tallies[row, min(first + step, part - 1)]
                        passed += (tally[thread] * worth + tally[_AHEAD] * int(thread == 0)) * int(first + step < part)
                passed = block_reduce("add", passed, thread, _BINS)
                (start, stop), kinds = _limits(n, parts, part), allocate((_EACH,), int64)
                for first in range(start, stop, _ROUND):
                    own, base = 0, first + thread * _EACH
                    for step in range(_EACH):
                        key = int(sort_key(x.reshape(rows, n)[row, min(base + step, n - 1)], self.largest))
                        kinds[step] = (int(key > found) | int(key == found) << 32) * int(base + step < stop)
                        own += kinds[step]
                    before, added = block_offsets(own, thread, _BINS)
                    before += passed
                    for step in range(_EACH):
                        if kinds[step] == 1 or (kinds[step] != 0 and before >> 32 < room):
                            picks[row, (before & 0xFFFFFFFF) + min(before >> 32, room)] = base + step
                        before += kinds[step]
                    passed += added


def narrowed(nodes: Nodes, x: Value, k: Size, largest: bool) -> tuple[tuple[Value, ...], Size]:
    """The picks, unless they are known to be of no use, and how many elements of each row are left to sort."""
    rows, n = product(x.type.shape[:-1]), x.type.shape[-1]
    if k == n or sizes.provably_le(n, _LONG):
        return (), n
    pays = sizes.minimum(sizes.less(_LONG, n), sizes.less_equal(2 * k, n), sizes.less(0, k), sizes.less(n, 1 << 31))
    enough = sizes.maximum(1024 // sizes.maximum(rows, 1), 1)
    parts = sizes.select(pays, sizes.minimum(ceildiv(n, _ROUND), enough, _MOST_PARTS), 0)
    tallies: tuple[Value, ...] = ()
    for top in range(key_type(x.type.dtype).bits, 0, -8):
        # Passes that differ in one opaque size share their kernel.
        tallies = (nodes.add(TallyKeys(k, largest, parts, sizes.select(pays, top, 0)), x, *tallies),)
    return (nodes.add(PickKeys(k, largest), x, *tallies),), sizes.select(pays, k, n)
