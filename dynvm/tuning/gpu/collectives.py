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
