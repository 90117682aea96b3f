"""The product of many rows: tiles of the operands in shared memory, and of the sums in registers.

Each warp sums 32 by 32 results. A block takes the depth a *step* at a time, and keeps several steps in shared memory,
so that the later ones arrive while it multiplies the first. *Teams* of warps share out each step, which keeps a
multiprocessor busy even if a small product gives it only one block. Their sums are added in a fixed order.
"""

from typing import Any

import attrs

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.gpu import WARP, barrier
from dynvm.hybrid.intrinsics import allocate, cast, const_range, fma
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, loops
from dynvm.ir.dtypes import int64
from dynvm.ir.indexing import as_index, ravel, unravel
from dynvm.ir.sizes import Shape, ceildiv, provably_le
from dynvm.targets.gpu.long_sums import ProductBlocks
from dynvm.targets.gpu.products.operands import WORDS, Arithmetic, OperandLoader, digits

_SIDE = 32  # of a warp's results
_BAND = 8  # lines that are read together from shared memory
_MOST_STAGES = 4  # which hide the latency of memory
_PADDING = 8  # after each row of partial sums, so that a warp's stores fall in different banks


@attrs.frozen
class Tiling:
    """A block makes `rows` by `columns` results, in steps of so many `runs`, of which it holds `stages` at a time."""

    rows: int
    columns: int
    teams: int
    runs: int
    stages: int

    @property
    def threads(self) -> int:
        return self.teams * self.rows * self.columns // _SIDE**2 * WARP

    @property
    def stage(self) -> int:
        return (self.rows + self.columns) * self.runs * WORDS

    @property
    def room(self) -> int:
        """The words of shared memory. The partial sums take the operands' place at the end."""
        return max(self.stages * self.stage, self.teams * self.rows * (self.columns + _PADDING))

    def grid(self, shape: Shape) -> Shape:
        return shape[0], ceildiv(shape[1], self.rows), ceildiv(shape[2], self.columns)


def _shapes(left: OperandLoader, right: OperandLoader, columns: Any) -> list[tuple[int, int, int]]:
    """Rows, columns and teams, the best first.

    Tiles are small, so that a product of a few hundred rows still has a block for each multiprocessor. Eight warps
    have 128 registers a thread, which is enough only if both operands are plain copies. Four have twice as many, and
    an operand that is read by the element needs them for its addresses.
    """
    is_narrow, least = provably_le(columns, _SIDE), (32, 32, 2)
    if not (left.is_vectorised and right.is_vectorised):
        return [(32, 32, 4) if is_narrow else (32, 64, 2), least]
    warps = 8 if left.present is None else 4
    if is_narrow:
        return [(64, 32, warps // 2), least]
    return [(64, 64, warps // 4) if left.arithmetic.on_tensor_cores else (32, 64, warps // 2), least]


def tiling_for(left: OperandLoader, right: OperandLoader, out: KernelTensor) -> Tiling:
    """The best that fits. Only copies that bypass the registers can be more than one step ahead."""
    word = left.arithmetic.word
    runs = 8 if word.bits <= 32 else 4  # 128 bytes, which is one word from each bank
    stages = range(_MOST_STAGES if left.is_vectorised or right.is_vectorised else 2, 1, -1)
    choices = (Tiling(*shape, runs, count) for shape in _shapes(left, right, out.shape[2]) for count in stages)
    return next(each for each in choices if each.room * word.itemsize <= left.arithmetic.shared_bytes)


def _staged(room: KernelTensor, tiling: Tiling, skipped: int, lines: int) -> KernelTensor:
    """One operand's `[stage, band, line, run, word]`. Each line of a band orders its runs differently, so that they
    lie in different banks for any one run. The same place in another band is a fixed distance away.
    """
    shape = (tiling.stages, lines // _BAND, _BAND, tiling.runs, WORDS)

    def locate(at: Any) -> Any:
        stage, band, line, run, word = at
        place = as_index(exprs.cast(run, int64) ^ exprs.cast(line, int64) & tiling.runs - 1, tiling.runs)
        return (stage * tiling.stage + ((skipped + band * _BAND + line) * tiling.runs + place) * WORDS + word,)

    return room.view(shape, locate)


@attrs.frozen
class _Share:
    """What one thread brings of each step of an operand: the same `run` of several lines."""

    operand: OperandLoader
    staged: KernelTensor
    run: Any
    places: Any  # the band of each line, and its place there
    lines: Any  # their indices in the operand
    words: Any  # the registers in which they wait, if they pass through registers

    @script
    def fetch(self, stage: Any, first: Any) -> None:
        for n in const_range(len(self.lines)):
            if self.operand.is_vectorised:
                target = self.staged[stage, *self.places[n], self.run]
                self.operand.start_copy(target, self.lines[n], first + self.run, self.staged.shape[-2])
            else:
                self.operand.load(self.words[n], self.lines[n], first + self.run, 1, 1)

    @script
    def deposit(self, stage: Any) -> None:
        for n in const_range(0 if self.operand.is_vectorised else len(self.lines)):
            self.operand.finish(self.words[n])
            _copy_run(self.words[n, 0], self.staged[stage, *self.places[n], self.run], self.operand.arithmetic, False)


@script
def _share_of(operand: OperandLoader, staged: Any, matrix: Any, first: Any, last: Any, thread: Any, count: int) -> Any:
    """Neighbouring threads read neighbours in memory. Lines beyond the `last` repeat it, and are never stored."""
    _, bands, _, runs, _ = staged.shape
    if operand.lies_along_depth:
        top, run = digits(thread, runs)
    else:
        run, top = digits(thread, count // runs)
    (band, line), skips = digits(top, _BAND), const_range(0, bands, count // runs // _BAND)
    places = tuple((band + skip, line) for skip in skips)
    lines = tuple(operand.locate(matrix, min(first + top + skip * _BAND, last)) for skip in skips)
    return _Share(operand, staged, run, places, lines, allocate((len(lines), 1, WORDS), staged.dtype))


@script
def _copy_run(source: Any, target: Any, arithmetic: Arithmetic, from_shared: bool) -> None:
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
    left: OperandLoader, right: OperandLoader, out: Any, tiling: Tiling, room: Any, block: Any, thread: Any
) -> None:
    (_, rows, columns), arithmetic, stages = out.shape, left.arithmetic, tiling.stages
    matrix, down, across = unravel(block, tiling.grid(out.shape))
    top, start = cast(down * tiling.rows, int64), cast(across * tiling.columns, int64)
    a, b = _staged(room, tiling, 0, tiling.rows), _staged(room, tiling, tiling.rows, tiling.columns)
    of_left = _share_of(left, a, matrix, top, rows - 1, thread, tiling.threads)
    of_right = _share_of(right, b, matrix, start, columns - 1, thread, tiling.threads)
    warp, lane = digits(thread, WARP)
    team, member = digits(warp, tiling.threads // WARP // tiling.teams)
    warp_row, warp_column = (digit * _SIDE for digit in digits(member, tiling.columns // _SIDE))
    sums = allocate((8, 4), arithmetic.sums)
    for i in range(8):
        for j in range(4):
            sums[i, j] = 0
    steps, each = ceildiv(left.runs, tiling.runs), tiling.runs // tiling.teams
    filled, copies = cast(0, int64), left.is_vectorised or right.is_vectorised
    chain = each // 2 if arithmetic.on_tensor_cores else each * WORDS
    blocks = ProductBlocks(sums, steps, chain, arithmetic.has_intrinsics)
    aside = blocks.allocate_room()
    for step in range(steps + stages - 1):
        oldest = filled + 1 if filled < stages - 1 else 0
        if step < steps:
            of_left.fetch(filled, step * tiling.runs)
            of_right.fetch(filled, step * tiling.runs)
        if copies:
            cuda.commit_copies()
        if step >= stages - 1:
            if arithmetic.on_tensor_cores:
                _add_on_tensor_cores(sums, a[oldest], b[oldest], warp_row, warp_column, lane, team, each, arithmetic)
            else:
                _add_in_threads(sums, a[oldest], b[oldest], warp_row, warp_column, lane, team, each, arithmetic)
            blocks.after_step(aside, step - (stages - 1))
        if step < steps:
            of_left.deposit(filled)
            of_right.deposit(filled)
        if copies:
            cuda.wait_for_copies(stages - 2)
        barrier()
        filled = oldest
    partial = partial_sums(room, (tiling.teams, tiling.rows, tiling.columns + _PADDING), arithmetic)
    for i in range(8):
        for j in range(4):
            row, column = _place_of_sum(i, j, lane, arithmetic)
            partial[team, warp_row + row, warp_column + column] = sums[i, j]
    barrier()
    _store(partial, out, matrix, top, start, tiling, thread)


def partial_sums(room: KernelTensor, shape: Shape, arithmetic: Arithmetic) -> Any:
    """The start of `room`, as sums."""
    words = room.view(shape, lambda at: (ravel(at, shape),))
    return KernelTensor(
        shape,
        arithmetic.sums,
        lambda *at: exprs.bitcast(words[at], arithmetic.sums),
        lambda at, value: words.store(at, exprs.bitcast(value, room.dtype)),
    )


@script
def _place_of_sum(i: Any, j: Any, lane: Any, arithmetic: Arithmetic) -> Any:
    """Where a thread's `sums[i, j]` is among its warp's results."""
    if arithmetic.on_tensor_cores:
        return i // 4 * 16 + j // 2 * 8 + (lane >> 2), i % 4 * 8 + (lane & 3) * 2 + j % 2
    # Four neighbouring lanes make a square, so that they read each operand in pairs, at half the cost.
    return i * 4 + (lane >> 4 << 1 | lane >> 1 & 1), j * 8 + (lane >> 1 & 6 | lane & 1)


@script
def _add_in_threads(
    sums: Any, a: Any, b: Any, top: Any, start: Any, lane: Any, team: Any, runs: int, arithmetic: Arithmetic
) -> None:
    these, those = allocate((WORDS,), sums.dtype), allocate((4, WORDS), sums.dtype)
    (y, x), top_band, left_band = _place_of_sum(0, 0, lane, arithmetic), top // _BAND, start // _BAND
    for run in range(runs):
        for j in range(4):
            _copy_run(b[left_band + j, x, team * runs + run], those[j], arithmetic, True)
        for i in range(8):
            _copy_run(a[top_band + i // 2, y + i % 2 * 4, team * runs + run], these, arithmetic, True)
            for k in range(WORDS):
                for j in range(4):
                    sums[i, j] = fma(these[k], those[j, k], sums[i, j])


@script
def _add_on_tensor_cores(
    sums: Any, a: Any, b: Any, top: Any, start: Any, lane: Any, team: Any, runs: int, arithmetic: Arithmetic
) -> None:
    """One instruction takes two runs of 16 rows and of 8 columns."""
    those, (which, line) = allocate((4, 2), a.dtype), digits(lane, _BAND)
    high, low = digits(which, 2)
    for pair in range(runs // 2):
        run = team * runs + 2 * pair
        for j in range(2):
            words = cuda.load_matrices(b, (start // _BAND + high + 2 * j, line, run + low, 0))
            those[2 * j, 0], those[2 * j, 1], those[2 * j + 1, 0], those[2 * j + 1, 1] = words
        for i in range(2):
            these = cuda.load_matrices(a, (top // _BAND + low + 2 * i, line, run + high, 0))
            for j in range(4):
                cuda.mma(sums[4 * i + j], these, those[j], arithmetic.operand)


@script
def _store(partial: Any, out: Any, matrix: Any, top: Any, start: Any, tiling: Tiling, thread: Any) -> None:
    """The compiler cannot move a load above a store that may alias it. So the epilogue is computed for all of a
    thread's results before any is stored, or else each would wait for memory in turn.
    """
    (_, rows, columns), apart = out.shape, tiling.threads // tiling.columns
    first, own = digits(thread, tiling.columns)
    results, column = allocate((tiling.rows // apart,), finished(out, (0, 0, 0), 0).dtype), start + own
    if column < columns:
        for n in range(tiling.rows // apart):
            row = min(first + n * apart, rows - 1 - top)
            total = partial[0, row, own]
            for team in range(1, tiling.teams):
                total += partial[team, row, own]
            results[n] = finished(out, (matrix, top + row, column), total)
        for n in range(tiling.rows // apart):
            if top + first + n * apart < rows:
                _without_epilogue(out, results.dtype)[matrix, top + first + n * apart, column] = results[n]


def _storing(out: KernelTensor, index: Any, total: Any) -> loops.Store:
    store = out.store(index, total)
    assert isinstance(store, loops.Store)
    return store


def finished(out: KernelTensor, index: Any, total: Any) -> Any:
    """What would be stored for a sum, after the epilogue."""
    return _storing(out, index, total).value


def _without_epilogue(out: KernelTensor, dtype: Any) -> Any:
    return KernelTensor(out.shape, dtype, None, lambda at, value: attrs.evolve(_storing(out, at, 0), value=value))
