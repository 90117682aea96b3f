"""The product of few rows, or of few columns, whose time goes to reading the other operand once, as in a GEMV.

What matters is to have megabytes of loads under way at once, so the work is cut small: into *patches* of 8 by 8
results, each with its depth cut into *slices* for several warps (sliced-K). Lane `4 * g + t` loads runs of row `g` and
of column `g` straight into registers, all before it uses any. Tensor cores take them as they are, since the order of
the terms does not matter so long as it is the same in both operands. The slices' sums are added in a fixed order.
"""

import attrs

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.gpu.machines import MULTIPROCESSORS
from dynvm.hybrid.gpu import WARP, barrier, shuffle
from dynvm.hybrid.intrinsics import allocate, cast, fma
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir.dtypes import DType, int32, int64
from dynvm.ir.exprs import Expr
from dynvm.ir.indexing import as_index, unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, product
from dynvm.targets.gpu.long_sums import BlockedSums
from dynvm.targets.gpu.products.operands import WORDS, OperandLoader, divmod_by_shift
from dynvm.targets.gpu.products.tile import after_epilogue, partial_sums

SIDE = 8  # of a patch: the columns of one tensor-core instruction
_LANES = WARP // SIDE  # that share a line
_MOST_BYTES = 128  # of each operand in a thread's registers, which leaves room for two blocks on a multiprocessor
_ENOUGH_BLOCKS = 8 * MULTIPROCESSORS  # a few waves, beyond which starting more blocks is estimated only to cost time


@attrs.frozen
class Patches:
    """A block has so many `warps`, each for one of a patch's `slices`. A lane loads so many `runs` at a time."""

    warps: int
    slices: int
    runs: int

    @property
    def shared_words(self) -> int:
        return self.warps * SIDE * SIDE

    def grid(self, shape: Shape) -> Shape:
        return shape[0], ceildiv(shape[1], SIDE), ceildiv(shape[2], SIDE)

    def blocks(self, shape: Shape) -> Size:
        return ceildiv(product(self.grid(shape)), self.warps // self.slices)


def patches_for(right: OperandLoader, shape: Shape, warps: int) -> Patches:
    """As many slices as the depth has work for, unless the columns alone make enough blocks."""
    register_bytes = max(right.arithmetic.word.itemsize, 4)  # A narrower word still takes a whole register.
    most_runs = _MOST_BYTES // (WORDS * register_bytes)
    if not isinstance(right.runs, int):  # The depth is unknown, so take a middle course.
        return Patches(warps, warps, most_runs // 2)

    known_patches = product(size for size in Patches(warps, 1, 1).grid(shape) if isinstance(size, int))
    least_runs = max(2, right.span)  # for one lane, to be worth the sum over the slices
    slices = warps
    while slices > 1:
        is_starved = right.runs < least_runs * slices * _LANES
        has_too_many_blocks = known_patches * slices > _ENOUGH_BLOCKS * warps
        if not is_starved and not has_too_many_blocks:
            break
        slices //= 2

    # A lane's runs are shared evenly among the fewest turns that its registers allow.
    spans = ceildiv(right.runs, slices * _LANES * right.span)
    turns = ceildiv(spans * right.span, most_runs)
    return Patches(warps, slices, ceildiv(spans, turns) * right.span)


@script
def multiply_patches(
    left: OperandLoader,
    right: OperandLoader,
    out: KernelTensor,
    plan: Patches,
    smem: KernelTensor,
    block: Size,
    thread: Size,
) -> None:
    """One thread's part in the patches of a block. `smem` is the block's shared memory."""
    _, rows, columns = out.shape
    arithmetic = left.arithmetic
    grid = plan.grid(out.shape)
    # The assembler knows that a shuffle's result is the same in a warp, and then needs no code for diverged lanes.
    warp = shuffle(cast(thread // WARP, int32), 0) & (plan.warps - 1)
    lane = thread % WARP
    patch_in_block, k_slice = divmod_by_shift(warp, plan.slices)
    g, t = divmod_by_shift(lane, _LANES)
    own_patch = block * (plan.warps // plan.slices) + patch_in_block
    # A warp with no patch of its own repeats the last, since it must still reach the barrier.
    patch = min(own_patch, product(grid) - 1)
    matrix, patch_row, patch_column = unravel(as_index(patch, product(grid)), grid)
    first_row = cast(patch_row * SIDE, int64)
    first_column = cast(patch_column * SIDE, int64)
    row = left.locate(matrix, min(first_row + g, rows - 1))
    column = right.locate(matrix, min(first_column + g, columns - 1))

    a_fragment = allocate((plan.runs, WORDS), arithmetic.word)
    b_fragment = allocate((plan.runs, WORDS), arithmetic.word)
    sums = allocate((4,), arithmetic.sums)
    for n in range(4):
        sums[n] = 0
    if k_slice == 0:
        # What the epilogue reads, such as a bias, is as far away as the weights, so it should come at the same time.
        _started = cuda.prefetches(
            after_epilogue(out, (matrix, min(first_row + g, rows - 1), min(first_column + 2 * t, columns - 1)), 0)
        )

    turns = ceildiv(left.runs, plan.slices * plan.runs * _LANES)
    additions = 2 * plan.runs if arithmetic.on_tensor_cores else 1
    blocked = BlockedSums(sums, turns, additions, arithmetic.has_intrinsics)
    spill = blocked.allocate_spill()
    for turn in range(turns):
        first = (turn * plan.slices + k_slice) * (plan.runs * _LANES) + t * right.span
        right.load(b_fragment, column, first, _LANES * right.span, right.span)
        left.load(a_fragment, row, first, _LANES * right.span, right.span)
        right.finish(b_fragment)
        if arithmetic.on_tensor_cores:
            _add_on_tensor_cores(sums, a_fragment, b_fragment, arithmetic.operand)
        else:
            _add_in_threads(sums, a_fragment, b_fragment, min(rows - first_row, SIDE), lane)
        blocked.after_step(spill, turn)

    partial = partial_sums(smem, (plan.warps, SIDE, SIDE), arithmetic)
    if arithmetic.on_tensor_cores:
        partial[warp, g, 2 * t], partial[warp, g, 2 * t + 1] = sums[0], sums[1]
    else:
        partial[warp, t, g], partial[warp, t + _LANES, g] = sums[0], sums[1]
    barrier()
    # The warps of the first two slices each add up and store half of the patch.
    for part in range(k_slice, 2, plan.slices):
        y, x = divmod_by_shift(part * WARP + lane, SIDE)
        if own_patch == patch and first_row + y < rows and first_column + x < columns:
            total = partial[patch_in_block * plan.slices, y, x]
            for other in range(1, plan.slices):
                total += partial[patch_in_block * plan.slices + other, y, x]
            out[matrix, first_row + y, first_column + x] = total


@script
def _add_on_tensor_cores(sums: KernelTensor, a_fragment: KernelTensor, b_fragment: KernelTensor, dtype: DType) -> None:
    """The instruction's other eight rows are zeros."""
    pairs_of_a = a_fragment.reshape(a_fragment.size // 2, 2)
    pairs_of_b = b_fragment.reshape(b_fragment.size // 2, 2)
    for n in range(a_fragment.size // 2):
        cuda.mma(sums, (pairs_of_a[n, 0], 0, pairs_of_a[n, 1], 0), pairs_of_b[n], dtype)


@script
def _add_in_threads(
    sums: KernelTensor, a_fragment: KernelTensor, b_fragment: KernelTensor, rows: Expr, lane: Expr
) -> None:
    """A lane multiplies its terms of its column by those of each row, which it gets from the lane that has them.

    The four lanes of a column then add up, and lane `t` of them keeps the sums for rows `t` and `t + 4`.
    """
    a = a_fragment.reshape(a_fragment.size)
    b = b_fragment.reshape(b_fragment.size)
    t = lane % _LANES
    for row in range(rows):
        total = cast(0, sums.dtype)
        owner = row * _LANES + t
        for n in range(a.size):
            total = fma(shuffle(a[n], owner), b[n], total)
        half = total + shuffle(total, lane ^ 1)
        whole = half + shuffle(half, lane ^ 2)
        for n in range(2):
            sums[n] += whole if row == t + n * _LANES else 0
