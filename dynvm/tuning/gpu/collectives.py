"""What the threads of a warp or a block compute together."""

from typing import Any

from dynvm.hybrid.gpu import WARP, ballot, barrier, shared, shuffle
from dynvm.hybrid.intrinsics import cast, const_range
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.dtypes import int32, int64

MARKS = 16  # values that each lane gives to `warp_marks`: as many loads as it takes to keep the memory busy


@script
def warp_and_lane(thread: Any) -> Any:
    """In int32, since the compiler does not know that a thread's number is small, and would work in 64 bits."""
    number = cast(thread, int32)
    return number >> 5, number & WARP - 1


@script
def warp_reduce(combine: str, value: Any, thread: Any) -> Any:
    """Fold the warp's values with an associative operation. Every thread gets the result."""
    for step in (16, 8, 4, 2, 1):
        value = exprs.op(combine, value, shuffle(value, warp_and_lane(thread)[1] ^ step))
    return shuffle(value, 0) if value.dtype.is_float else value  # lanes may disagree on NaN and the sign of zero


@script
def block_reduce(combine: str, value: Any, thread: Any, count: int) -> Any:
    """As `warp_reduce`, over a block of `count` threads."""
    value = warp_reduce(combine, value, thread)
    if count > WARP:
        partial, (own, lane) = shared((count // WARP,), value.dtype), warp_and_lane(thread)
        if lane == 0:
            partial[own] = value
        barrier()
        value = partial[0]
        for warp in const_range(1, count // WARP):
            value = exprs.op(combine, value, partial[warp])
        barrier()
    return value


@script
def warp_scan(value: Any, thread: Any) -> Any:
    """The sum of the values in this lane and those below it."""
    _, lane = warp_and_lane(thread)
    for step in (1, 2, 4, 8, 16):
        below = shuffle(value, lane - step & WARP - 1)
        value = value + below if lane >= step else value
    return value


@script
def block_offsets(value: Any, thread: Any, count: int) -> Any:
    """Of integers in a block of `count` threads: the sum over the threads before this one, and the sum over all."""
    partial, through = shared((count // WARP,), value.dtype), warp_scan(value, thread)
    own, lane = warp_and_lane(thread)
    if lane == WARP - 1:
        partial[own] = through
    barrier()
    before, total = through - value, exprs.cast(0, value.dtype)
    for warp in range(count // WARP):
        part = partial[warp]
        before += part if cast(warp, int32) < own else 0
        total += part
    barrier()
    return before, total


@script
def warp_marks(comparison: str, values: Any, other: Any, lane: Any) -> Any:
    """A bit for each element of a stretch whose `comparison` with `other` holds.

    A lane's `values[step]` is element `32 * step + lane`. Lane `i` gets the bits of the 64 elements from `64 * i`.
    """
    bits = 0
    for word in range(MARKS // 2):
        low = ballot(exprs.op(comparison, values[2 * word], other))
        high = ballot(exprs.op(comparison, values[2 * word + 1], other))
        bits = low | high << WARP if cast(word, int32) == lane else bits
    return bits


@script
def span_marks(start: Any, stop: Any, lane: Any) -> Any:
    """As `warp_marks`, the bits of the elements from `start` up to `stop`."""
    first = lane * 2 * WARP
    return _low_bits(cast(stop, int32) - first) & ~_low_bits(cast(start, int32) - first)


@script
def _low_bits(count: Any) -> Any:
    return -1 if count >= 2 * WARP else (cast(1, int64) << int(max(count, 0))) - 1
