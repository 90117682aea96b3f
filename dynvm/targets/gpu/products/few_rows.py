"""The product of few rows, or of few columns, whose time goes to reading the other operand once.

What matters is to have megabytes of loads under way at once, so the work is cut small: a *patch* of 8 by 8 results,
whose depth is shared among a *team* of warps. Lane `4 * g + t` loads runs of row `g` and of column `g` straight into
registers, all before it uses any. Tensor cores take them as they are, since the order of the terms does not matter so
long as it is the same in both operands. The warps' sums are added in a fixed order.
"""

from typing import Any

import attrs

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.gpu import WARP, barrier, shuffle
from dynvm.hybrid.intrinsics import allocate, cast, fma
from dynvm.hybrid.script import script
from dynvm.ir.dtypes import int32, int64
from dynvm.ir.indexing import as_index, unravel
from dynvm.ir.sizes import Shape, ceildiv, product
from dynvm.targets.gpu.long_sums import ProductBlocks
from dynvm.targets.gpu.products.operands import WORDS, OperandLoader, digits
from dynvm.targets.gpu.products.tile import finished, partial_sums

SIDE = 8  # of a patch
_LANES = WARP // SIDE  # that share a line
_MOST_BYTES = 128  # of each operand in a thread's registers, which leaves room for two blocks on a multiprocessor
_ENOUGH_BLOCKS = 1024  # a few rounds on the largest GPU, beyond which starting more blocks only costs time


@attrs.frozen
class Patches:
    """A block of so many `warps` gives each patch a `team` of them. A lane loads so many `runs` at a time."""

    warps: int
    team: int
    runs: int

    @property
    def room(self) -> int:
        return self.warps * SIDE * SIDE

    def grid(self, shape: Shape) -> Shape:
        return shape[0], ceildiv(shape[1], SIDE), ceildiv(shape[2], SIDE)

    def blocks(self, shape: Shape) -> Any:
        return ceildiv(product(self.grid(shape)), self.warps // self.team)


def patches_for(right: OperandLoader, shape: Shape, warps: int) -> Patches:
    """Teams as large as the depth has work for, unless the columns alone make enough blocks."""
    most = _MOST_BYTES // (WORDS * max(right.arithmetic.word.itemsize, 4))
    if not isinstance(right.runs, int):
        return Patches(warps, warps, most // 2)
    patches = product(size for size in Patches(warps, 1, 1).grid(shape) if isinstance(size, int))
    team = warps
    while team > 1 and (right.runs < max(2, right.span) * team * _LANES or patches * team > _ENOUGH_BLOCKS * warps):
        team //= 2
    spans = ceildiv(right.runs, team * _LANES * right.span)
    turns = ceildiv(spans * right.span, most)
    return Patches(warps, team, ceildiv(spans, turns) * right.span)


@script
def multiply_patches(
    left: OperandLoader, right: OperandLoader, out: Any, plan: Patches, room: Any, block: Any, thread: Any
) -> None:
    (_, rows, columns), arithmetic, grid = out.shape, left.arithmetic, plan.grid(out.shape)
    # The assembler knows that a shuffle's result is the same in a warp, and then needs no code for diverged lanes.
    warp, lane = shuffle(cast(thread // WARP, int32), 0) & plan.warps - 1, thread % WARP
    (slot, member), (g, t) = digits(warp, plan.team), digits(lane, _LANES)
    wanted = block * (plan.warps // plan.team) + slot
    patch = min(wanted, product(grid) - 1)  # a warp with none of its own must still reach the barrier
    matrix, down, across = unravel(as_index(patch, product(grid)), grid)
    top, start = cast(down * SIDE, int64), cast(across * SIDE, int64)
    row, column = left.locate(matrix, min(top + g, rows - 1)), right.locate(matrix, min(start + g, columns - 1))
    these, those = allocate((plan.runs, WORDS), arithmetic.word), allocate((plan.runs, WORDS), arithmetic.word)
    sums = allocate((4,), arithmetic.sums)
    for n in range(4):
        sums[n] = 0
    if member == 0:  # a bias is as far away as the weights, so it should come at the same time
        _started = cuda.prefetches(finished(out, (matrix, min(top + g, rows - 1), min(start + 2 * t, columns - 1)), 0))
    turns = ceildiv(left.runs, plan.team * plan.runs * _LANES)
    blocks = ProductBlocks(sums, turns, 2 * plan.runs if arithmetic.on_tensor_cores else 1, arithmetic.has_intrinsics)
    aside = blocks.allocate_room()
    for turn in range(turns):
        first = (turn * plan.team + member) * (plan.runs * _LANES) + t * right.span
        right.load(those, column, first, _LANES * right.span, right.span)
        left.load(these, row, first, _LANES * right.span, right.span)
        right.finish(those)
        if arithmetic.on_tensor_cores:
            _add_on_tensor_cores(sums, these, those, arithmetic.operand)
        else:
            _add_in_threads(sums, these, those, min(rows - top, SIDE), lane)
        blocks.after_step(aside, turn)
    partial = partial_sums(room, (plan.warps, SIDE, SIDE), arithmetic)
    if arithmetic.on_tensor_cores:
        partial[warp, g, 2 * t], partial[warp, g, 2 * t + 1] = sums[0], sums[1]
    else:
        partial[warp, t, g], partial[warp, t + _LANES, g] = sums[0], sums[1]
    barrier()
    # The team's first two warps store half of the patch each.
    for part in range(member, 2, plan.team):
        y, x = digits(part * WARP + lane, SIDE)
        if wanted == patch and top + y < rows and start + x < columns:
            total = partial[slot * plan.team, y, x]
            for other in range(1, plan.team):
                total += partial[slot * plan.team + other, y, x]
            out[matrix, top + y, start + x] = total


@script
def _add_on_tensor_cores(sums: Any, these: Any, those: Any, dtype: Any) -> None:
    """The instruction's other eight rows are zeros."""
    pairs_of_a, pairs_of_b = these.reshape(these.size // 2, 2), those.reshape(those.size // 2, 2)
    for n in range(these.size // 2):
        cuda.mma(sums, (pairs_of_a[n, 0], 0, pairs_of_a[n, 1], 0), pairs_of_b[n], dtype)


@script
def _add_in_threads(sums: Any, these: Any, those: Any, rows: Any, lane: Any) -> None:
    """A lane multiplies its terms of its column by those of each row, which it gets from the lane that has them.

    The four lanes of a column then add up, and lane `t` of them keeps the sums for rows `t` and `t + 4`.
    """
    a, b, t = these.reshape(these.size), those.reshape(those.size), lane % _LANES
    for row in range(rows):
        total, owner = cast(0, sums.dtype), row * _LANES + t
        for n in range(a.size):
            total = fma(shuffle(a[n], owner), b[n], total)
        half = total + shuffle(total, lane ^ 1)
        whole = half + shuffle(half, lane ^ 2)
        for n in range(2):
            sums[n] += whole if row == t + n * _LANES else 0
