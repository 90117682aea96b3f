"""The product of many rows: tiles of the operands in shared memory, and of the sums in registers.

Each warp sums 32 by 32 results. A block takes the depth a *step* at a time, and keeps several steps in shared memory,
one in each *stage* of a software pipeline, so that the later ones arrive while it multiplies the first. Each step is
cut into *slices* for different warps (sliced-K), which keeps a multiprocessor busy even if a small product gives it
only one block. The slices' sums are added in a fixed order.
"""

from typing import NamedTuple

import attrs

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.gpu.machines import SHARED_MEMORY_BANKS
from dynvm.hybrid.gpu import WARP, barrier
from dynvm.hybrid.intrinsics import allocate, cast, const_range, fma
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, loops
from dynvm.ir.dtypes import DType, int64
from dynvm.ir.exprs import Expr, Integer, Scalar
from dynvm.ir.indexing import as_index, ravel, unravel
from dynvm.ir.sizes import Shape, Size, ceildiv, provably_le
from dynvm.targets.gpu.long_sums import BlockedSums
from dynvm.targets.gpu.products.operands import WORDS, Arithmetic, Line, OperandLoader, divmod_by_shift

_SIDE = 32  # of a warp's results, of which each thread holds 8 by 4
_BAND = 8  # lines that are read together from shared memory, as `ldmatrix` does
_MOST_STAGES = 4  # which are estimated to hide the latency of global memory
_PADDING = 8  # after each row of partial sums, so that a warp's stores fall in different banks


@attrs.frozen
class Tiling:
    """A block makes `rows` by `columns` results, in steps of so many `runs`, of which it holds `stages` at a time."""

    rows: int
    columns: int
    slices: int
    runs: int
    stages: int

    @property
    def threads(self) -> int:
        return self.slices * self.rows * self.columns // _SIDE**2 * WARP

    @property
    def stage_words(self) -> int:
        return (self.rows + self.columns) * self.runs * WORDS

    @property
    def shared_words(self) -> int:
        """The partial sums take the operands' place at the end."""
        return max(self.stages * self.stage_words, self.slices * self.rows * (self.columns + _PADDING))

    def grid(self, shape: Shape) -> Shape:
        return shape[0], ceildiv(shape[1], self.rows), ceildiv(shape[2], self.columns)


class _TileShape(NamedTuple):
    rows: int
    columns: int
    slices: int


# Its two stages fit in the shared memory of every GPU, whatever the dtype.
_LEAST_TILE = _TileShape(32, 32, 2)


def _preferred_shape(left: OperandLoader, right: OperandLoader, columns: Size) -> _TileShape:
    """Tiles are small, so that a product of a few hundred rows still has a block for each multiprocessor.

    Eight warps have 128 registers a thread, which is enough only if both operands are plain copies. Four have twice as
    many, and an operand that is read by the element needs them for its addresses. No GPU has timed these choices.
    """
    is_narrow = provably_le(columns, _SIDE)
    if not (left.is_vectorised and right.is_vectorised):
        return _TileShape(32, 32, slices=4) if is_narrow else _TileShape(32, 64, slices=2)
    warps = 8 if left.present is None else 4
    if is_narrow:
        return _TileShape(64, 32, slices=warps // 2)
    if left.arithmetic.on_tensor_cores:
        return _TileShape(64, 64, slices=warps // 4)
    return _TileShape(32, 64, slices=warps // 2)


def tiling_for(left: OperandLoader, right: OperandLoader, out: KernelTensor) -> Tiling:
    """The best that fits in shared memory."""
    word = left.arithmetic.word
    # A step of a line is one word from each bank, and a word of 64 bits takes two banks.
    runs = SHARED_MEMORY_BANKS // WORDS // ceildiv(word.bits, 32)
    # Only copies that bypass the registers can be more than one step ahead.
    most_stages = _MOST_STAGES if left.is_vectorised or right.is_vectorised else 2
    for shape in _preferred_shape(left, right, out.shape[2]), _LEAST_TILE:
        for stages in range(most_stages, 1, -1):
            tiling = Tiling(*shape, runs, stages)
            if tiling.shared_words * word.itemsize <= left.arithmetic.shared_bytes:
                return tiling
    raise AssertionError("the least tile does not fit in shared memory")


def _swizzled(smem: KernelTensor, tiling: Tiling, skipped: int, lines: int) -> KernelTensor:
    """One operand's `[stage, band, line, run, word]`, after the `skipped` lines of the other in each stage.

    The runs of a line are swizzled by XOR with its number, so that a band's lines lie in different banks for any one
    run. The same place in another band is a fixed distance away.
    """
    shape = (tiling.stages, lines // _BAND, _BAND, tiling.runs, WORDS)

    def locate(at: Shape) -> Shape:
        stage, band, line, run, word = at
        place = as_index(exprs.cast(run, int64) ^ (exprs.cast(line, int64) & (tiling.runs - 1)), tiling.runs)
        return (stage * tiling.stage_words + ((skipped + band * _BAND + line) * tiling.runs + place) * WORDS + word,)

    return smem.view(shape, locate)


@attrs.frozen
class _TileCopy:
    """What one thread brings of each step of an operand: the same `run` of several lines."""

    operand: OperandLoader
    staged: KernelTensor
    run: Expr
    places: tuple[tuple[Expr, Expr], ...]  # the band of each line, and its place there
    lines: tuple[Line, ...]  # their indices in the operand
    words: KernelTensor  # the registers in which they wait, if they pass through registers

    @script
    def fetch(self, stage: Expr, first: Integer) -> None:
        """Start the loads for the step whose `first` run this is, into a `stage` or else into registers."""
        for n in const_range(len(self.lines)):
            if self.operand.is_vectorised:
                target = self.staged[stage, *self.places[n], self.run]
                self.operand.start_copy(target, self.lines[n], first + self.run, self.staged.shape[-2])
            else:
                self.operand.load(self.words[n], self.lines[n], first + self.run, 1, 1)

    @script
    def store_to_shared(self, stage: Expr) -> None:
        """Move on to shared memory whatever `fetch` left in registers."""
        if not self.operand.is_vectorised:
            for n in const_range(len(self.lines)):
                self.operand.finish(self.words[n])
                target = self.staged[stage, *self.places[n], self.run]
                _copy_run(self.words[n, 0], target, self.operand.arithmetic, from_shared=False)


@script
def _tile_copy(
    operand: OperandLoader, staged: KernelTensor, matrix: Size, first: Integer, last: Size, thread: Size, count: int
) -> _TileCopy:
    """Neighbouring threads read neighbours in memory. Lines beyond the `last` repeat it, and are never stored."""
    bands = int(staged.shape[1])
    runs = int(staged.shape[3])
    if operand.lies_along_depth:
        top, run = divmod_by_shift(thread, runs)
    else:
        run, top = divmod_by_shift(thread, count // runs)
    band, line = divmod_by_shift(top, _BAND)
    skips = const_range(0, bands, count // runs // _BAND)
    places = tuple((band + skip, line) for skip in skips)
    lines = tuple(operand.locate(matrix, min(first + top + skip * _BAND, last)) for skip in skips)
    return _TileCopy(operand, staged, run, places, lines, allocate((len(lines), 1, WORDS), staged.dtype))


@script
def _copy_run(source: KernelTensor, target: KernelTensor, arithmetic: Arithmetic, from_shared: bool) -> None:
    """Between shared memory and registers."""
    if not arithmetic.has_vectors:
        for word in range(WORDS):
            target[word] = source[word]
    elif from_shared:
        target[0], target[1], target[2], target[3] = cuda.load_vector(source, 0, source.dtype)
    else:
        cuda.store_vector(target, 0, tuple(source))


@script
def multiply_tile(
    left: OperandLoader,
    right: OperandLoader,
    out: KernelTensor,
    tiling: Tiling,
    smem: KernelTensor,
    block: Size,
    thread: Size,
) -> None:
    """One thread's part in the tile of a block. `smem` is the block's shared memory."""
    _, rows, columns = out.shape
    arithmetic = left.arithmetic
    stages = tiling.stages
    matrix, tile_row, tile_column = unravel(block, tiling.grid(out.shape))
    top = cast(tile_row * tiling.rows, int64)
    first_column = cast(tile_column * tiling.columns, int64)
    a = _swizzled(smem, tiling, 0, tiling.rows)
    b = _swizzled(smem, tiling, tiling.rows, tiling.columns)
    left_copy = _tile_copy(left, a, matrix, top, rows - 1, thread, tiling.threads)
    right_copy = _tile_copy(right, b, matrix, first_column, columns - 1, thread, tiling.threads)

    warp, lane = divmod_by_shift(thread, WARP)
    k_slice, warp_in_slice = divmod_by_shift(warp, tiling.threads // WARP // tiling.slices)
    warp_row, warp_column = (digit * _SIDE for digit in divmod_by_shift(warp_in_slice, tiling.columns // _SIDE))
    sums = allocate((8, 4), arithmetic.sums)
    for i in range(8):
        for j in range(4):
            sums[i, j] = 0

    # Each turn fills one stage and multiplies the oldest. The first turns only fill, and the last only multiply.
    steps = ceildiv(left.runs, tiling.runs)
    slice_runs = tiling.runs // tiling.slices
    newest = cast(0, int64)
    is_async = left.is_vectorised or right.is_vectorised
    additions = slice_runs // 2 if arithmetic.on_tensor_cores else slice_runs * WORDS
    blocked = BlockedSums(sums, steps, additions, arithmetic.has_intrinsics)
    spill = blocked.allocate_spill()
    for step in range(steps + stages - 1):
        oldest = newest + 1 if newest < stages - 1 else 0
        if step < steps:
            left_copy.fetch(newest, step * tiling.runs)
            right_copy.fetch(newest, step * tiling.runs)
        if is_async:
            cuda.commit_copies()
        if step >= stages - 1:
            if arithmetic.on_tensor_cores:
                _add_on_tensor_cores(
                    sums, a[oldest], b[oldest], warp_row, warp_column, lane, k_slice, slice_runs, arithmetic
                )
            else:
                _add_in_threads(
                    sums, a[oldest], b[oldest], warp_row, warp_column, lane, k_slice, slice_runs, arithmetic
                )
            blocked.after_step(spill, step - (stages - 1))
        if step < steps:
            left_copy.store_to_shared(newest)
            right_copy.store_to_shared(newest)
        if is_async:
            cuda.wait_for_copies(stages - 2)
        barrier()
        newest = oldest

    # The sums go through shared memory, to add up the slices and so that neighbouring threads store neighbours.
    partial = partial_sums(smem, (tiling.slices, tiling.rows, tiling.columns + _PADDING), arithmetic)
    for i in range(8):
        for j in range(4):
            row, column = _place_of_sum(i, j, lane, arithmetic)
            partial[k_slice, warp_row + row, warp_column + column] = sums[i, j]
    barrier()
    _store(partial, out, matrix, top, first_column, tiling, thread)


def partial_sums(smem: KernelTensor, shape: Shape, arithmetic: Arithmetic) -> KernelTensor:
    """The start of `smem`, as sums."""
    words = smem.view(shape, lambda at: (ravel(at, shape),))
    return KernelTensor(
        shape,
        arithmetic.sums,
        lambda *at: exprs.bitcast(words[at], arithmetic.sums),
        lambda at, value: words.store(at, exprs.bitcast(value, smem.dtype)),
    )


@script
def _place_of_sum(i: Integer, j: Integer, lane: Expr, arithmetic: Arithmetic) -> tuple[Expr, Expr]:
    """Where a thread's `sums[i, j]` is among its warp's results."""
    if arithmetic.on_tensor_cores:  # Each `sums[i]` is one fragment of 16 by 8, laid out as `cuda.mma` describes.
        return i // 4 * 16 + j // 2 * 8 + (lane >> 2), i % 4 * 8 + (lane & 3) * 2 + j % 2
    # Four neighbouring lanes make a square, so that they read each operand in pairs, at half the cost.
    return i * 4 + ((lane >> 4 << 1) | (lane >> 1 & 1)), j * 8 + ((lane >> 1 & 6) | (lane & 1))


@script
def _add_in_threads(
    sums: KernelTensor,
    a: KernelTensor,
    b: KernelTensor,
    top: Expr,
    first_column: Expr,
    lane: Expr,
    k_slice: Expr,
    runs: int,
    arithmetic: Arithmetic,
) -> None:
    """Add the products of one slice of a step, an outer product of 8 rows and 4 columns for each word."""
    a_fragment = allocate((WORDS,), sums.dtype)
    b_fragment = allocate((4, WORDS), sums.dtype)
    y, x = _place_of_sum(0, 0, lane, arithmetic)
    top_band = top // _BAND
    left_band = first_column // _BAND
    for run in range(runs):
        for j in range(4):
            _copy_run(b[left_band + j, x, k_slice * runs + run], b_fragment[j], arithmetic, from_shared=True)
        for i in range(8):
            _copy_run(
                a[top_band + i // 2, y + i % 2 * 4, k_slice * runs + run], a_fragment, arithmetic, from_shared=True
            )
            for k in range(WORDS):
                for j in range(4):
                    sums[i, j] = fma(a_fragment[k], b_fragment[j, k], sums[i, j])


@script
def _add_on_tensor_cores(
    sums: KernelTensor,
    a: KernelTensor,
    b: KernelTensor,
    top: Expr,
    first_column: Expr,
    lane: Expr,
    k_slice: Expr,
    runs: int,
    arithmetic: Arithmetic,
) -> None:
    """One instruction takes two runs of 16 rows and of 8 columns."""
    b_fragment = allocate((4, 2), a.dtype)
    fragment, line = divmod_by_shift(lane, _BAND)
    high, low = divmod_by_shift(fragment, 2)
    for pair in range(runs // 2):
        run = k_slice * runs + 2 * pair
        for j in range(2):
            words = cuda.load_matrices(b, (first_column // _BAND + high + 2 * j, line, run + low, 0))
            b_fragment[2 * j, 0], b_fragment[2 * j, 1], b_fragment[2 * j + 1, 0], b_fragment[2 * j + 1, 1] = words
        for i in range(2):
            a_fragment = cuda.load_matrices(a, (top // _BAND + low + 2 * i, line, run + high, 0))
            for j in range(4):
                cuda.mma(sums[4 * i + j], a_fragment, b_fragment[j], arithmetic.operand)


@script
def _store(
    partial: KernelTensor, out: KernelTensor, matrix: Size, top: Expr, first_column: Expr, tiling: Tiling, thread: Size
) -> None:
    """Add up the slices' `partial` sums, and store them through the epilogue.

    The compiler cannot move a load above a store that may alias it. So the epilogue is computed for all of a thread's
    results before any is stored, or else each would wait for memory in turn.
    """
    _, rows, columns = out.shape
    row_stride = tiling.threads // tiling.columns
    first, tile_x = divmod_by_shift(thread, tiling.columns)
    results = allocate((tiling.rows // row_stride,), after_epilogue(out, (0, 0, 0), 0).dtype)
    column = first_column + tile_x
    if column < columns:
        for n in range(tiling.rows // row_stride):
            row = min(first + n * row_stride, rows - 1 - top)
            total = partial[0, row, tile_x]
            for k_slice in range(1, tiling.slices):
                total += partial[k_slice, row, tile_x]
            results[n] = after_epilogue(out, (matrix, top + row, column), total)
        for n in range(tiling.rows // row_stride):
            if top + first + n * row_stride < rows:
                _without_epilogue(out, results.dtype)[matrix, top + first + n * row_stride, column] = results[n]


def _store_statement(out: KernelTensor, index: tuple[Integer, ...], total: Scalar) -> loops.Store:
    store = out.store(index, total)
    assert isinstance(store, loops.Store)
    return store


def after_epilogue(out: KernelTensor, index: tuple[Integer, ...], total: Scalar) -> Expr:
    """What would be stored for a sum, after the epilogue."""
    return _store_statement(out, index, total).value


def _without_epilogue(out: KernelTensor, dtype: DType) -> KernelTensor:
    return KernelTensor(
        out.shape, dtype, None, lambda at, value: attrs.evolve(_store_statement(out, at, 0), value=value)
    )
