"""How a head's matrices are addressed, fetched into shared memory, and stored."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from dynvm.gpu.cuda import intrinsics as cuda
from dynvm.hybrid.gpu import WARP, shared, shuffle
from dynvm.hybrid.intrinsics import cast
from dynvm.hybrid.script import script
from dynvm.hybrid.tensors import KernelTensor
from dynvm.ir import exprs, loops, sizes
from dynvm.ir.dtypes import DType, float32, int32, int64
from dynvm.ir.exprs import Const, Expr, Integer, Load, as_expr
from dynvm.ir.indexing import as_index, unravel
from dynvm.ir.sizes import Shape, Size, Symbol, ceildiv, product

Count = TypeVar("Count", int, Size)


@script
def digits(number: Integer, extents: Shape) -> tuple[Expr, ...]:
    """`unravel`, into variables. As sizes, the digits would be worked out again wherever they are used."""
    return tuple(cast(digit, int64) for digit in unravel(as_index(number, product(extents)), extents))


@script
def uniform_warp_and_lane(thread: Integer) -> tuple[Expr, Expr]:
    """The shuffle shows the assembler that a warp's lanes agree, and so stay together in branches on its number."""
    return cast(shuffle(cast(thread // WARP, int32), 0), int64), cast(thread, int64) & WARP - 1


class _Layout(NamedTuple):
    """A matrix in memory. Each stride is a constant times a size, so that its alignment can still be proved."""

    start: Expr
    constants: tuple[int, ...]
    factors: tuple[Expr, ...]


def _layout(matrix: KernelTensor) -> _Layout | None:
    index = Symbol("row", upper=matrix.shape[0] - 1), Symbol("column", upper=matrix.shape[1] - 1)
    element = matrix[index]
    if not isinstance(element, Load) or (position := exprs.size_of(element.args[1])) is None:
        return None
    start, *next_ones = (sizes.substitute(position, dict(zip(index, at))) for at in ((0, 0), (1, 0), (0, 1)))
    strides = [each - start for each in next_ones]
    if position != start + index[0] * strides[0] + index[1] * strides[1]:
        return None
    constants = tuple(math.gcd(*sizes.terms_of(stride).values()) for stride in strides)
    factors = (as_expr(stride // constant if constant else 1) for stride, constant in zip(strides, constants))
    return _Layout(element.args[0] + start, constants, tuple(factors))


@script
def rebased(matrix: KernelTensor) -> KernelTensor:
    """The same matrix, with its address and strides in variables if it has any. That shortens the source."""
    layout = _layout(matrix)
    if layout is None:
        return matrix
    start, factors = layout.start, layout.factors
    return _strided(start, matrix.shape, layout.constants, factors)


def _strided(start: Expr, shape: Shape, constants: tuple[int, ...], factors: tuple[Expr, ...]) -> KernelTensor:
    down, across = (constant * as_index(factor, sizes.MAX_DIM) for constant, factor in zip(constants, factors))

    def read(row: Size, column: Size) -> Expr:
        return Load(start, row * down + column * across)

    return KernelTensor(shape, start.dtype.target, read, lambda at, value: loops.Store(start, read(*at).args[1], value))


def unstretched(matrix: KernelTensor) -> tuple[KernelTensor, Expr | bool]:
    """The matrix as it is unless its columns turn out to be broadcast, and a condition under which they are not."""
    layout = _layout(matrix)
    if layout is None or isinstance(across := layout.factors[1], Const):
        return matrix, True
    return _strided(layout.start, matrix.shape, layout.constants, (layout.factors[0], as_expr(1))), across == 1


def rounded_up(count: Count, multiple: int) -> Count:
    return ceildiv(count, multiple) * multiple


def per_vector(dtype: DType) -> int:
    return cuda.VECTOR_BYTES // dtype.itemsize


def tile_bytes(height: int, width: int, dtype: DType) -> int:
    return height * (width + per_vector(dtype)) * dtype.itemsize


@script
def shared_tile(height: int, width: int, dtype: DType) -> KernelTensor:
    """A matrix whose rows are an even number of vectors. One more between them puts neighbours in different banks."""
    return _without_padding(shared((height, width + per_vector(dtype)), dtype), width)


def _without_padding(room: KernelTensor, width: int) -> KernelTensor:
    return room.view((room.shape[0], width), lambda at: at)


@script
def start_fetch(tile: KernelTensor, source: KernelTensor, first: Integer, thread: Integer, threads: int) -> None:
    """Start to fill `tile` with the rows of `source` from `first` on, and with zeros beyond its edges."""
    (height, width), (rows, columns), run = tile.shape, source.shape, per_vector(tile.dtype)
    left = cast(min(rows - first, height), int32)
    if cuda.lies_in_runs(source, run) and cuda.is_aligned(source):
        lanes = _power_of_two_from(width // run)  # for one row
        top, vector = digits(thread, (threads // lanes, lanes))
        start, column = first + top, vector * run
        own = rebased(_from_corner(source, start, column))
        if lanes * run == width or vector < width // run:
            for row in range(0, height, threads // lanes):
                if height % (threads // lanes) == 0 or top + row < height:
                    wanted = cast(top + row, int32) < left and (width == columns or vector < columns // run)
                    cuda.start_copy(tile, (top + row, column), own, (row, 0), wanted)
    else:
        place = cast(thread, int32)
        while place < height * width:
            place = cuda.rolled(place)  # copies of this rare loop would cost registers
            row, column = digits(place, (width, height))[::-1] if _runs_down(source) else digits(place, tile.shape)
            tile[row, column] = source[first + row, column] if row < left and column < columns else 0
            place += threads
    cuda.commit_copies()


def _power_of_two_from(count: Size) -> int:
    assert isinstance(count, int), "a tile has a fixed size"
    return 1 << (count - 1).bit_length()


def _from_corner(matrix: KernelTensor, row: Integer, column: Integer) -> KernelTensor:
    top, left = as_index(row, matrix.shape[0]), as_index(column, matrix.shape[1])
    return matrix.view(matrix.shape, lambda at: (top + at[0], left + at[1]))


def _runs_down(matrix: KernelTensor) -> bool:
    """Whether the neighbours in memory are in one column."""
    layout = _layout(matrix)
    return layout is not None and layout.constants[0] < layout.constants[1]


@script
def store_run(out: KernelTensor, row: Integer, column: Integer, values: Sequence[Expr], dtype: DType) -> None:
    """Store those of 2 or 4 neighbouring float32s that are within the matrix `out`, rounded to `dtype`."""
    if not cuda.lies_in_runs(out, len(values)):
        for offset, value in enumerate(values):
            if column + offset < out.shape[1]:
                out[row, column + offset] = value if dtype is float32 else cuda.narrow(value, dtype)
    elif column < out.shape[1]:
        pairs = zip(values[::2], values[1::2])
        words = values if dtype is float32 else tuple(cuda.pack(a, b, dtype) for a, b in pairs)
        cuda.store_vector(out, (row, column), words)
