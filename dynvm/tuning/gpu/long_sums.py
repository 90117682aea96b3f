"""Long sums in a GPU's tuned kernels, which keep them in registers. `ir.summing` says why they are taken in blocks.

What is put aside between blocks lies in a thread's local memory, so it takes no registers, and short sums never touch
it. That *room* has two rows: the recent sums, and the totals that are kept.
"""

from typing import Any

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.intrinsics import cast
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.dtypes import int32, int64
from dynvm.ir.summing import carry


@script
def ends_block(done: Any, count: Any, length: int) -> Any:
    """Whether `count` makes several blocks of this `length`, which is a power of two, and one ends at `done`."""
    assert length & length - 1 == 0
    reached = cast(done, int64)
    return (cast(count, int64) > length) & ((reached & length - 1 == 0) | (reached >= count))


@script
def put_aside(room: Any, count: int, is_first: Any, is_last: Any, fade: Any = 1, on_cuda: bool = True) -> None:
    """Move `count` recent sums into the totals, which are first multiplied by `fade`.

    In their place comes what the next block starts from or, after the last, the whole sums.
    """
    at = cast(0, int32)
    while at < count:
        if on_cuda:
            at = cuda.rolled(at)  # unrolled, the loop would bring the room into registers
        total, lost = carry(exprs.select(is_first, 0, room[1, at] * fade), room[0, at])
        room[0, at], room[1, at] = exprs.select(is_last, total, lost), total
        at += 1
