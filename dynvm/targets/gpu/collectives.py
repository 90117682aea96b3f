"""What the threads of a warp or a block compute together."""

from dynvm.hybrid.gpu import WARP, barrier, shared, shuffle
from dynvm.hybrid.intrinsics import cast, const_range
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.dtypes import int32, int64, uint32
from dynvm.ir.exprs import Expr, Integer
from dynvm.ir.sizes import Size

# How many elements each lane loads before it looks at any: an estimate of what keeps the memory busy. At most 16, since
# the radix select keeps two bits for each in one word.
LOADS_PER_LANE = 16
WARP_TILE = WARP * LOADS_PER_LANE  # the elements that a warp loads at once


@script
def warp_and_lane(thread: Size) -> tuple[Expr, Expr]:
    """In int32, so that what is worked out from them takes half as many instructions."""
    number = cast(thread, int32)
    return number >> 5, number & (WARP - 1)


@script
def warp_reduce(combine: str, value: Expr, thread: Size) -> Expr:
    """Fold the warp's values with an associative operation. Every thread gets the result."""
    for step in (16, 8, 4, 2, 1):
        value = exprs.op(combine, value, shuffle(value, warp_and_lane(thread)[1] ^ step))
    # The lanes may disagree on NaN and on the sign of zero, so all take the result of the first.
    return shuffle(value, 0) if value.dtype.is_float else value


@script
def block_reduce(combine: str, value: Expr, thread: Size, count: int) -> Expr:
    """As `warp_reduce`, over a block of `count` threads."""
    value = warp_reduce(combine, value, thread)
    if count > WARP:
        partial = shared((count // WARP,), value.dtype)
        own_warp, lane = warp_and_lane(thread)
        if lane == 0:
            partial[own_warp] = value
        barrier()
        value = partial[0]
        for warp in const_range(1, count // WARP):
            value = exprs.op(combine, value, partial[warp])
        barrier()
    return value


@script
def warp_scan(value: Expr, thread: Size) -> Expr:
    """An inclusive prefix sum: the sum of the values in this lane and those below it."""
    _, lane = warp_and_lane(thread)
    for step in (1, 2, 4, 8, 16):
        below = shuffle(value, (lane - step) & (WARP - 1))
        value = value + below if lane >= step else value
    return value


@script
def block_scan(value: Expr, thread: Size, count: int) -> tuple[Expr, Expr]:
    """An exclusive prefix sum of integers in a block of `count` threads, and their total."""
    partial = shared((count // WARP,), value.dtype)
    inclusive = warp_scan(value, thread)
    own_warp, lane = warp_and_lane(thread)
    if lane == WARP - 1:
        partial[own_warp] = inclusive
    barrier()
    before = inclusive - value
    total = exprs.cast(0, value.dtype)
    for warp in range(count // WARP):
        part = partial[warp]
        before += part if cast(warp, int32) < own_warp else 0
        total += part
    barrier()
    return before, total


@script
def bit_if(condition: Expr, step: Integer) -> Expr:
    """A word with bit `step` set if `condition` holds."""
    return cast(condition, uint32) << cast(step, uint32)


@script
def transpose_bits(marks: Expr, lane: Expr) -> Expr:
    """Bit `j` of lane `i` is bit `i` of the `marks` of lane `j`. That is a ballot for each bit, in five shuffles.

    So a warp can load neighbouring elements in each step, and then have those of one step in one lane.
    """
    for distance, low in (16, 0x0000FFFF), (8, 0x00FF00FF), (4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555):
        other = shuffle(marks, lane ^ distance)
        is_low = lane & distance == 0
        kept = cast(low, uint32) if is_low else ~cast(low, uint32)
        marks = (marks & kept) | ((other << distance if is_low else other >> distance) & ~kept)
    return marks


@script
def bits_below(count: Size) -> Expr:
    """A word with its lowest `count` bits set, where that may be negative or more than there are."""
    return cast((cast(1, int64) << cast(min(max(count, 0), WARP), int64)) - 1, uint32)
