"""Long sums in the CPU's tuned kernels, which are taken in k-blocks: ranges of the axis that is summed over.

A kernel sums each k-block in registers and leaves a matrix of those sums in memory. `add_block` then adds them to a
compensated total. The blocks are there for accuracy, as `ir.summing` explains, and not for the caches. Their size
decides how a result is rounded, so it is the same on every machine.
"""

from collections.abc import Iterable

import attrs

from dynvm.hybrid.intrinsics import Range, allocate, vectorize
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType
from dynvm.ir.sizes import Shape, Size, ceildiv
from dynvm.ir.summing import PRODUCT_BLOCK, carry, product_is_short


@attrs.frozen
class KBlocks:
    """`range(extent)` in `count` blocks of one `size`, but for the last. There is always a block, even if empty."""

    extent: Size
    size: Size
    count: Size

    def start(self, block: Size) -> Size:
        return block * self.size

    def length(self, block: Size) -> Size:
        if self.count * self.size == self.extent:
            return self.size
        return sizes.minimum(self.size, self.extent - self.start(block))

    def stop(self, block: Size) -> Size:
        return self.start(block) + self.length(block)


@attrs.frozen
class KRange:
    """The terms of one k-block: in each of some segments of a row, some of the elements."""

    first_segment: Size
    segments: Size
    first_element: Size
    elements: Size
    segment_length: Size


def k_blocks(extent: Size, dtype: DType, terms: Size = 1) -> KBlocks:
    """The blocks for a loop that adds so many `terms` in each iteration. Integers add exactly, and need only one."""
    if not dtype.is_float or extent == 1 or product_is_short(extent * terms):
        return KBlocks(extent, size=extent, count=1)
    size = sizes.maximum(PRODUCT_BLOCK // terms, 1)
    if isinstance(extent, int):
        # As many blocks as before, but as even as can be.
        size = ceildiv(extent, ceildiv(extent, size))
    return KBlocks(extent, size, count=sizes.maximum(ceildiv(extent, size), 1))


def block_range(count: Size) -> Iterable[int]:
    """`range(count)`, which leaves no loop in the code if there is just one block."""
    return (0,) if count == 1 else Range.over("serial", count)


@script
def allocate_totals(shape: Shape, dtype: DType, blocks: Size) -> KernelTensor | None:
    """Scratch for `add_block`, if there may be several `blocks`: the totals so far, and what rounding took of them."""
    return None if sizes.provably_le(blocks, 1) else allocate((2, *shape), dtype)


@script
def add_block(sums: KernelTensor, height: Size, totals: KernelTensor | None, block: Size, blocks: Size) -> None:
    """The first `height` rows of `sums` are those of one `block`. Add to them those of the blocks before it."""
    if totals is not None and blocks > 1:
        kept, lost = totals[0], totals[1]
        for i in range(height):
            for j in vectorize(totals.shape[-1]):
                # The scratch is uninitialised until the first block has been added.
                recent = sums[i, j] + exprs.select(block > 0, lost[i, j], 0)
                total, error = carry(exprs.select(block > 0, kept[i, j], 0), recent)
                sums[i, j] = total
                kept[i, j] = total
                lost[i, j] = error
