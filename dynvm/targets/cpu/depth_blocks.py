"""Long sums in the CPU's tuned kernels, which leave a matrix of them in memory after each block of their terms.

`ir.summing` says why sums are taken in blocks.
"""

from typing import Any

import attrs

from dynvm.hybrid.intrinsics import Range, allocate, vectorize
from dynvm.hybrid.script import script
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.sizes import Size, ceildiv
from dynvm.ir.summing import PRODUCT_BLOCK, carry, product_is_short


@attrs.frozen
class Cut:
    """`range(length)` in so many `parts` of a `size`. There is always a part, even if it is empty."""

    length: Size
    size: Size
    parts: Size

    def first(self, part: Size) -> Size:
        return part * self.size

    def count(self, part: Size) -> Size:
        is_even = self.parts * self.size == self.length
        return self.size if is_even else sizes.minimum(self.size, self.length - self.first(part))


def cut(length: Size, dtype: DType, terms: Size = 1) -> Cut:
    """Blocks for a loop that adds so many `terms` in each iteration. Integers add exactly, and need none."""
    if not dtype.is_float or length == 1 or product_is_short(length * terms):
        return Cut(length, length, 1)
    size = sizes.maximum(PRODUCT_BLOCK // terms, 1)
    if isinstance(length, int):
        size = ceildiv(length, ceildiv(length, size))  # as even as can be
    return Cut(length, size, sizes.maximum(ceildiv(length, size), 1))


def each_of(count: Size) -> Any:
    """`range(count)`, which leaves no loop in the code if there is just one block."""
    return (0,) if count == 1 else Range.over("serial", count)


@script
def room_to_carry(shape: Any, dtype: DType, blocks: Any) -> Any:
    """Scratch for `add_block`, if there may be several `blocks`."""
    return None if sizes.provably_le(blocks, 1) else allocate((2, *shape), dtype)


@script
def add_block(sums: Any, height: Any, room: Any, block: Any, blocks: Any) -> None:
    """The first rows of `sums` are those of one `block`. Add to them those of the blocks before it."""
    if room is not None and blocks > 1:
        kept, lost = room[0], room[1]
        for i in range(height):
            for j in vectorize(room.shape[-1]):
                recent = sums[i, j] + exprs.select(block > 0, lost[i, j], 0)
                total, rest = carry(exprs.select(block > 0, kept[i, j], 0), recent)
                sums[i, j], kept[i, j], lost[i, j] = total, total, rest
