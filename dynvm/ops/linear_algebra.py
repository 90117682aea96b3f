"""What is composed of matrix products or of row operations: scaled and grouped products, determinants, inverses."""

import functools

from dynvm.ir import sizes
from dynvm.ir.dtypes import float64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, reductions, views
from dynvm.ops.builder import Tensor, apply, current, require, scalar
from dynvm.ops.compaction import argwhere
from dynvm.ops.conditions import all_at_least, broadcastable
from dynvm.ops.creation import eye, full, positions
from dynvm.ops.looping import Step, loop
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import bounded, plus, ranked, shaped, widened
from dynvm.ops.padding import pad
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


def grouped_matmul(
    x: Tensor, weights: Tensor, chosen: Tensor, bias: Tensor | None = None, transposed: bool = False
) -> Tensor:
    """Each row of `x[tokens, depth]` times its matrices, `chosen[tokens, picks]`, as in a mixture of experts.

    `weights` is `[groups, depth, width]`, or if `transposed` `[groups, width, depth]`, and the result is
    `[tokens, picks, width]`. There is one product for each group, of the rows that chose it.
    """
    wide, weights, bias = widened(x, weights, bias)
    tokens, depth = ranked(x, "the input", 2)
    groups = ranked(weights, "the weights", 3)[0]
    if transposed:
        width = shaped(weights, "the weights", groups, None, depth).shape[1]
    else:
        width = shaped(weights, "the weights", groups, depth, None).shape[2]
    picks = shaped(chosen, "group_indices", tokens, None).shape[1]
    if bias is not None:
        bias = shaped(bias, "the bias", groups, width)
    choices = views.with_shape(bounded(chosen, "group_indices", groups - 1), (tokens * picks,))

    def one_group(group: Size, state: list[Tensor]) -> Step:
        (results,) = state
        places = argwhere(ew.equal(choices, scalar(group)))
        rows = indexing.take(wide, ew.divide(views.squeeze(places, [1]), scalar(sizes.maximum(picks, 1))), 0)
        matrix = views.pick(weights, 0, group)
        product = matmul(rows, views.transpose(matrix, (1, 0)) if transposed else matrix)
        product = plus(product, None if bias is None else views.pick(bias, 0, group))
        return Step([indexing.scatter_nd(results, places, product)])

    (y,) = loop(groups, [full((tokens * picks, width), 0, wide.dtype)], one_group).state
    return ew.cast(views.with_shape(y, (tokens, picks, width)), x.dtype)


def segmented_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows of `x[rows, depth]` times its own matrix of `weights[groups, depth, width]`.

    `ends[groups]` has the row before which each run ends. The rows after the last run give zeros.
    """
    rows, depth = ranked(x, "the input", 2)
    groups, _, width = shaped(weights, "the weights", None, depth, None).shape
    limits = pad(shaped(ends, "the offsets", groups), [1], [0])

    def one_group(group: Size, state: list[Tensor]) -> Step:
        start, end = current().elements(views.narrow(limits, 0, group, 2))
        is_run = all_at_least(0, [start, end - start, rows - end])
        require(is_run, "the offsets ", start, " and ", end, " must rise, within the ", rows, " rows")
        run = views.narrow(x, 0, start, sizes.minimum(sizes.maximum(end - start, 0), rows))
        return Step([], [matmul(run, views.pick(weights, 0, group))])

    (products,) = loop(groups, [], one_group).parts
    return views.with_shape(pad(products, [0, 0], [rows - products.shape[0], 0]), (rows, width))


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
