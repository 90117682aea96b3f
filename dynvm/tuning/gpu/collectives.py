"""What the threads of a warp or a block compute together."""

from typing import Any

from dynvm.hybrid.gpu import WARP, barrier, shared, shuffle
from dynvm.hybrid.intrinsics import const_range
from dynvm.hybrid.script import script
from dynvm.ir import exprs


@script
def warp_reduce(combine: str, value: Any, thread: Any) -> Any:
    """Fold the warp's values with an associative operation. Every thread gets the result."""
    for step in (16, 8, 4, 2, 1):
        value = exprs.op(combine, value, shuffle(value, thread % WARP ^ step))
    return shuffle(value, 0) if value.dtype.is_float else value  # lanes may disagree on NaN and the sign of zero


@script
def block_reduce(combine: str, value: Any, thread: Any, count: int) -> Any:
    """As `warp_reduce`, over a block of `count` threads."""
    value = warp_reduce(combine, value, thread)
    if count > WARP:
        partial = shared((count // WARP,), value.dtype)
        if thread % WARP == 0:
            partial[thread // WARP] = value
        barrier()
        value = partial[0]
        for warp in const_range(1, count // WARP):
            value = exprs.op(combine, value, partial[warp])
        barrier()
    return value


@script
def warp_scan(value: Any, thread: Any) -> Any:
    """The sum of the values in this lane and those below it."""
    for step in (1, 2, 4, 8, 16):
        below = shuffle(value, thread + WARP - step & WARP - 1)
        value = value + below if thread % WARP >= step else value
    return value


@script
def block_offsets(value: Any, thread: Any, count: int) -> Any:
    """Of integers in a block of `count` threads: the sum over the threads before this one, and the sum over all."""
    partial, through = shared((count // WARP,), value.dtype), warp_scan(value, thread)
    if thread % WARP == WARP - 1:
        partial[thread // WARP] = through
    barrier()
    before, total = through - value, exprs.cast(0, value.dtype)
    for warp in range(count // WARP):
        before += partial[warp] if warp < thread // WARP else 0
        total += partial[warp]
    barrier()
    return before, total
