"""Long sums in a GPU's tuned kernels, which keep them in registers. `ir.summing` says why they are taken in blocks.

What is put aside between blocks lies in a thread's local memory, so it takes no registers, and short sums never touch
it. That *room* has two rows: the recent sums, and the totals that are kept.
"""

from typing import Any

import attrs

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.intrinsics import allocate, cast
from dynvm.hybrid.script import script
from dynvm.ir import exprs
from dynvm.ir.dtypes import int32, int64
from dynvm.ir.summing import PRODUCT_BLOCK, carry, product_is_short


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


@attrs.frozen
class ProductBlocks:
    """The blocks of a product whose loop has so many `steps`, each of which adds to one of the `sums` `chain` times."""

    sums: Any
    steps: Any
    chain: int
    on_cuda: bool

    @property
    def are_needed(self) -> bool:
        return self.sums.dtype.is_float and not product_is_short(self.steps * self.chain)

    @script
    def allocate_room(self) -> Any:
        return allocate((2, self.sums.size), self.sums.dtype) if self.are_needed else None

    @script
    def after_step(self, room: Any, step: Any) -> None:
        """Once the last step is over, `sums` are whole."""
        sums, length = self.sums.reshape(self.sums.size), 1 << (PRODUCT_BLOCK // self.chain).bit_length() - 1
        if self.are_needed and ends_block(step + 1, self.steps, length):
            for n in range(sums.size):
                room[0, n] = sums[n]
            put_aside(room, sums.size, step < length, step + 1 == self.steps, 1, self.on_cuda)
            for n in range(sums.size):
                sums[n] = room[0, n]
