"""Long sums in a GPU's tuned kernels, which keep them in registers. `ir.summing` says why they are taken in blocks.

What is put aside between blocks lies in a thread's local memory, so it takes no registers, and short sums never touch
it. That *spill* array has two rows: the recent sums, and the totals that are kept.
"""

import attrs

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.intrinsics import allocate, cast
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs
from dynvm.ir.dtypes import int32, int64
from dynvm.ir.exprs import Expr, Integer, Scalar
from dynvm.ir.sizes import Size
from dynvm.ir.summing import PRODUCT_BLOCK, carry, product_is_short


@script
def ends_block(done: Integer, count: Integer, length: int) -> Expr:
    """Whether `count` makes several blocks of this `length`, which is a power of two, and one ends at `done`."""
    assert length & (length - 1) == 0
    reached = cast(done, int64)
    return (cast(count, int64) > length) & ((reached & (length - 1) == 0) | (reached >= count))


@script
def put_aside(
    spill: KernelTensor, count: int, is_first: Scalar, is_last: Scalar, rescale: Scalar = 1, on_cuda: bool = True
) -> None:
    """Move `count` recent sums into the totals, which are first multiplied by `rescale`.

    In their place comes what the next block starts from or, after the last, the whole sums.
    """
    at = cast(0, int32)
    while at < count:
        if on_cuda:
            at = cuda.rolled(at)  # Unrolled, the loop would bring the array into registers.
        total, lost = carry(exprs.select(is_first, 0, spill[1, at] * rescale), spill[0, at])
        spill[0, at], spill[1, at] = exprs.select(is_last, total, lost), total
        at += 1


@attrs.frozen
class BlockedSums:
    """The `sums` of a product whose loop has so many `steps`, each of which makes so many `additions` to each sum."""

    sums: KernelTensor
    steps: Size
    additions: int
    on_cuda: bool

    @property
    def are_needed(self) -> bool:
        return self.sums.dtype.is_float and not product_is_short(self.steps * self.additions)

    @property
    def steps_per_block(self) -> int:
        """The most that fit in a block, rounded down to a power of two."""
        return 1 << ((PRODUCT_BLOCK // self.additions).bit_length() - 1)

    @script
    def allocate_spill(self) -> KernelTensor | None:
        return allocate((2, self.sums.size), self.sums.dtype) if self.are_needed else None

    @script
    def after_step(self, spill: KernelTensor, step: Integer) -> None:
        """Once the last step is over, `sums` are whole."""
        sums = self.sums.reshape(self.sums.size)
        length = self.steps_per_block
        if self.are_needed and ends_block(step + 1, self.steps, length):
            for n in range(sums.size):
                spill[0, n] = sums[n]
            put_aside(spill, sums.size, step < length, step + 1 == self.steps, 1, self.on_cuda)
            for n in range(sums.size):
                sums[n] = spill[0, n]
