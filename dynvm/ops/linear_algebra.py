"""What is composed of matrix products or of row operations: scaled products, determinants, inverses."""

import functools

from dynvm.ir import sizes
from dynvm.ir.dtypes import float64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, reductions, views
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.conditions import broadcastable
from dynvm.ops.creation import eye, full, positions
from dynvm.ops.looping import Step, loop
from dynvm.ops.matmul import matmul
from dynvm.ops.primitive import common_dtype


def gemm(a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1) -> Tensor:
    """`alpha * (a @ b) + beta * c`. As in BLAS, `c` is not read if `beta` is 0."""
    product = matmul(a, b)
    terms = [(product, alpha)]
    if c is not None and beta != 0:
        terms.append((broadcastable(c, product.shape), beta))
    dtype = common_dtype("gemm", *(x for x, _ in terms))
    # Integers are scaled as floats if they cannot hold a factor, and only the sum is rounded.
    holds_factors = dtype.is_float or all(
        dtype.lowest <= factor <= dtype.highest and factor % 1 == 0 for _, factor in terms
    )
    if not holds_factors:
        terms = [(ew.cast(x, float64), factor) for x, factor in terms]
    scaled = [x if factor == 1 else ew.multiply(x, factor) for x, factor in terms]
    return ew.cast(functools.reduce(ew.add, scaled), dtype)


def _stack_of_squares(x: Tensor, what: str) -> Tensor:
    """`x` as `[count, order, order]`, in float64."""
    is_square = sizes.equal(x.shape[-2], x.shape[-1]) if x.ndim >= 2 else 0
    require(is_square, f"{what} needs square matrices, but the shape is ", x.shape)
    return views.with_shape(ew.cast(x, float64), (sizes.product(x.shape[:-2]), x.shape[-1], x.shape[-1]))


def _pivot_row_number(matrices: Tensor, column: Size) -> Tensor:
    """For each matrix, the row from the diagonal down whose entry in `column` is largest."""
    is_above = ew.less(positions(matrices.shape, 1), scalar(column))
    candidates = ew.where(is_above, -1, ew.absolute(views.narrow(matrices, 2, column, 1)))
    return reductions.place_of_extreme("max", candidates, 1)


def _eliminate(column: Size, state: list[Tensor]) -> Step:
    """One step of Gaussian elimination with partial pivoting. The rows above `column` are no longer used."""
    matrices, product = state
    batch, rows, columns = (positions(matrices.shape, axis) for axis in range(3))
    best = _pivot_row_number(matrices, column)
    pivot_row = apply(indexing.Lookup(), matrices, batch, best, columns)
    pivot = views.narrow(pivot_row, 2, column, 1)
    swapped = ew.where(ew.equal(rows, best), views.narrow(matrices, 1, column, 1), matrices)
    factors = ew.divide(views.narrow(swapped, 2, column, 1), ew.where(ew.equal(pivot, 0), 1, pivot))
    # Swapping two rows changes the determinant's sign.
    signed = ew.where(ew.equal(best, scalar(column)), pivot, ew.negative(pivot))
    return Step([ew.subtract(swapped, ew.multiply(factors, pivot_row)), ew.multiply(product, signed)])


def determinant(x: Tensor) -> Tensor:
    """Of each matrix in the last two axes. It is the product of the pivots, computed in float64."""
    dtype = common_dtype("a determinant", x, kinds=ew.FLOATS)
    matrices = _stack_of_squares(x, "a determinant")
    count, order, _ = matrices.shape
    product = full((count, 1, 1), 1, float64)
    if order != 0:
        _, product = loop(order, [matrices, product], _eliminate).state
    return views.with_shape(ew.cast(product, dtype), x.shape[:-2])


def _clear_column(column: Size, state: list[Tensor]) -> Step:
    """One step of Gauss-Jordan elimination with partial pivoting, which leaves a single 1 in `column`."""
    (matrices,) = state
    batch, rows, columns = (positions(matrices.shape, axis) for axis in range(3))
    best = _pivot_row_number(matrices, column)
    pivot_row = apply(indexing.Lookup(), matrices, batch, best, columns)
    unit_row = ew.divide(pivot_row, views.narrow(pivot_row, 2, column, 1))
    swapped = ew.where(ew.equal(rows, best), views.narrow(matrices, 1, column, 1), matrices)
    cleared = ew.subtract(swapped, ew.multiply(views.narrow(swapped, 2, column, 1), unit_row))
    return Step([ew.where(ew.equal(rows, scalar(column)), unit_row, cleared)])


def inverse(x: Tensor) -> Tensor:
    """Of each matrix in the last two axes, computed in float64. That of a singular matrix is not finite."""
    dtype = common_dtype("an inverse", x, kinds=ew.FLOATS)
    matrices = _stack_of_squares(x, "an inverse")
    order = matrices.shape[1]
    if order == 0:
        return x
    beside_identity = views.concat([matrices, views.expand(eye(order, order, float64), matrices.shape)], 2)
    (reduced,) = loop(order, [beside_identity], _clear_column).state
    return views.with_shape(ew.cast(views.narrow(reduced, 2, order, order), dtype), x.shape)
