"""What the kernels share: their operands, the way into shared memory, and the parts of an online softmax.

An online softmax keeps, for the keys that it has seen, their highest score (the *peak*), the *total* of their weights
relative to that, and the *sums* of their values times those weights. A higher peak fades what was there before.
"""

import math
from typing import Any, NamedTuple

import attrs
import numpy as np

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.gpu import shared
from dynvm.hybrid.intrinsics import cast
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import Tensor, buffer
from dynvm.ir import exprs, sizes
from dynvm.ir.dtypes import DType, float32, int32, int64, uint16
from dynvm.ir.exprs import Const, Expr, Load, as_expr
from dynvm.ir.indexing import as_index, unravel
from dynvm.ir.sizes import Shape, Size, Symbol, ceildiv, product
from dynvm.tuning.attention_pattern import Attending
from dynvm.tuning.matrices import transposed

# The peak of no keys. Were it -inf, a hidden key's weight would be NaN until the first visible key is seen.
NO_PEAK = float(np.finfo(np.float32).min)


@attrs.frozen
class AttendingOnCuda(Attending):
    stored: DType  # of q, k and v, and of any further input that is narrow
    is_split: Size  # the condition under which the keys are shared out among blocks
    runs_on_host = False

    @script
    def operands(self, inputs: Any, head: Any) -> Any:
        """For one head: q, k and v with a row for each query or key, and the further inputs."""
        q, k, v, *others = (rebased(x[head]) for x in self.broadcast(*inputs))
        return q, transposed(k), v, others

    def read(self, x: Tensor, *at: Any) -> Expr:
        return cuda.widen(x[at], self.stored) if x.dtype is uint16 else x[at]


@script
def digits(number: Any, extents: Any) -> Any:
    """`unravel`, into variables. As sizes, the digits would be worked out again wherever they are used."""
    return tuple(cast(digit, int64) for digit in unravel(as_index(number, product(extents)), extents))


class _Layout(NamedTuple):
    """A matrix in memory. Each stride is a constant times a size, so that its alignment can still be proved."""

    start: Expr
    constants: tuple[int, ...]
    factors: tuple[Expr, ...]


def _layout(matrix: Tensor) -> _Layout | None:
    index = Symbol("row", upper=matrix.shape[0] - 1), Symbol("column", upper=matrix.shape[1] - 1)
    element = matrix[index]
    if not isinstance(element, Load) or (position := exprs.size_of(element.args[1])) is None:
        return None
    start, *next_ones = (sizes.substitute(position, dict(zip(index, at))) for at in ((0, 0), (1, 0), (0, 1)))
    strides = [each - start for each in next_ones]
    if position != start + index[0] * strides[0] + index[1] * strides[1]:
        return None
    constants = tuple(math.gcd(*sizes.terms_of(stride).values()) for stride in strides)
    return _Layout(element.args[0] + start, constants, tuple(as_expr(s // c) for s, c in zip(strides, constants)))


@script
def rebased(matrix: Any) -> Any:
    """The same matrix, with its address and strides in variables if it has any. That halves the time to compile."""
    layout = _layout(matrix)
    if layout is None:
        return matrix
    start, factors = layout.start, layout.factors
    return _strided(start, matrix.shape, layout.constants, factors)


def _strided(start: Expr, shape: Shape, constants: tuple[int, ...], factors: tuple[Expr, ...]) -> Tensor:
    down, across = (constant * as_index(factor, sizes.MAX_DIM) for constant, factor in zip(constants, factors))
    return buffer(start, (sizes.MAX_DIM,)).view(shape, lambda at: (at[0] * down + at[1] * across,))


def unstretched(matrix: Tensor) -> tuple[Tensor, Any]:
    """The matrix as it is unless its columns turn out to be broadcast, and a condition under which they are not."""
    layout = _layout(matrix)
    if layout is None or isinstance(across := layout.factors[1], Const):
        return matrix, True
    return _strided(layout.start, matrix.shape, layout.constants, (layout.factors[0], as_expr(1))), across == 1


def rounded_up(count: Any, multiple: int) -> Any:
    return ceildiv(count, multiple) * multiple


def per_vector(dtype: DType) -> int:
    return cuda.VECTOR_BYTES // dtype.itemsize


def tile_bytes(height: int, width: int, dtype: DType) -> int:
    return height * (width + per_vector(dtype)) * dtype.itemsize


@script
def shared_tile(height: int, width: int, dtype: DType) -> Any:
    """A matrix whose rows are an even number of vectors. One more between them puts neighbours in different banks."""
    return _without_padding(shared((height, width + per_vector(dtype)), dtype), width)


def _without_padding(room: Tensor, width: int) -> Tensor:
    return room.view((room.shape[0], width), lambda at: at)


@script
def start_fetch(tile: Any, source: Any, first: Any, thread: Any, threads: int) -> None:
    """Start to fill `tile` with the rows of `source` from `first` on, and with zeros beyond its edges."""
    (height, width), (rows, columns), run = tile.shape, source.shape, per_vector(tile.dtype)
    left = cast(min(rows - first, height), int32)
    if cuda.lies_in_runs(source, run) and cuda.is_aligned(source):
        vectors = width // run
        for turn in range(ceildiv(height * vectors, threads)):
            row, vector = digits(turn * threads + thread, (height, vectors))
            if height * vectors % threads == 0 or row < height:
                wanted = cast(row, int32) < left and (width == columns or vector < columns // run)
                cuda.start_copy(tile, (row, vector * run), source, (first + row, vector * run), wanted)
    else:
        place = cast(thread, int64)
        while place < height * width:  # a loop of known length would be unrolled, which is wasted on this rare one
            row, column = digits(place, (width, height))[::-1] if _runs_down(source) else digits(place, tile.shape)
            tile[row, column] = source[first + row, column] if row < left and column < columns else 0
            place += threads
    cuda.commit_copies()


def _runs_down(matrix: Tensor) -> bool:
    """Whether the neighbours in memory are in one column."""
    layout = _layout(matrix)
    return layout is not None and layout.constants[0] < layout.constants[1]


def weight(score: Any, peak: Any) -> Expr:
    """`exp(score - peak)`. The subtraction comes first, since a mask's lowest float would overflow in the product."""
    return cuda.fast_exp2((score - peak) * math.log2(math.e))


def higher(peak: Any, score: Any) -> Expr:
    """This passes over a NaN, which reaches the result through its weight."""
    return exprs.op("larger", peak, score)


def normalised(sums: Expr, total: Expr, inverse: Expr, keys: Size, drops_nan: bool) -> Expr:
    """A total of 0 means that every key is hidden. Their weights are then 0 / 0, unless there are none."""
    if drops_nan:
        return exprs.select(total != total, 0.0, sums * exprs.select(total == 0, 0.0, inverse))
    return sums * exprs.select(as_expr(keys) == 0, 0.0, inverse)


@script
def store_run(out: Any, row: Any, column: Any, values: Any, dtype: DType) -> None:
    """Store those of 2 or 4 neighbouring float32s that are within the matrix `out`, rounded to `dtype`."""
    if not cuda.lies_in_runs(out, len(values)):
        for offset, value in enumerate(values):
            if column + offset < out.shape[1]:
                out[row, column + offset] = value if dtype is float32 else cuda.narrow(value, dtype)
    elif column < out.shape[1]:
        pairs = zip(values[::2], values[1::2])
        words = values if dtype is float32 else tuple(cuda.pack(a, b, dtype) for a, b in pairs)
        cuda.store_vector(out, (row, column), words)
