"""Converters for matrix products, determinants and identity matrices."""

import functools
from typing import Any

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, dtype_for
from dynvm.ir import sizes
from dynvm.ir.dtypes import float64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import indexing, reductions, views
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.compaction import argwhere
from dynvm.ops.conditions import broadcastable
from dynvm.ops.creation import full, positions
from dynvm.ops.einsum import einsum
from dynvm.ops.indexing import Lookup
from dynvm.ops.looping import Step, loop
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import (
    bounded,
    plus,
    ranked,
    shaped,
    widened,
)
from dynvm.ops.primitive import common_dtype

converts("MatMul")(matmul)
converts("Einsum")(lambda *inputs, equation: einsum(equation, inputs))


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ShapeError(f"the right operand of Gemm must be a matrix, not {list(b.shape)}")
    a = views.move_axis(a, -2, -1) if transA and a.ndim > 1 else a
    product = matmul(a, views.move_axis(b, 0, bool(transB)))
    terms = (
        [(product, alpha)] if c is None or beta == 0 else [(product, alpha), (broadcastable(c, product.shape), beta)]
    )
    dtype = common_dtype("Gemm", *(x for x, _ in terms))
    # Integers are scaled as floats if they cannot hold a factor, and only the sum is rounded.
    held = dtype.is_float or all(dtype.lowest <= factor <= dtype.highest and factor % 1 == 0 for _, factor in terms)
    terms = [(x if held else ew.cast(x, float64), factor) for x, factor in terms]
    return ew.cast(
        functools.reduce(ew.add, (x if factor == 1 else ew.multiply(x, factor) for x, factor in terms)), dtype
    )


@converts("GroupedMatMul")
def grouped_matmul(x: Tensor, weights: Tensor, chosen: Tensor, bias: Any = None, *, transB: int = 0) -> Tensor:
    """One product for each group, of the rows that chose it."""
    wide, weights, bias = widened(x, weights, bias)
    (tokens, depth), groups = ranked(x, "the input", 2), ranked(weights, "the weights", 3)[0]
    shaped(weights, "the weights", groups, *((None, depth) if transB else (depth, None)))
    width, picks = weights.shape[1 if transB else 2], shaped(chosen, "group_indices", tokens, None).shape[1]
    bias = bias and shaped(bias, "the bias", groups, width)
    flat = views.with_shape(bounded(chosen, "group_indices", groups - 1), (tokens * picks,))

    def one_group(group: Size, state: list[Tensor]) -> Step:
        places = argwhere(ew.equal(flat, scalar(group)))
        rows = indexing.take(wide, ew.divide(views.squeeze(places, [1]), scalar(sizes.maximum(picks, 1))), 0)
        product = matmul(rows, views.move_axis(views.pick(weights, 0, group), 0, bool(transB)))
        return Step(
            [apply(indexing.ScatterND(1), *state, places, plus(product, bias and views.pick(bias, 0, group)))], []
        )

    (y,) = loop(groups, [full((tokens * picks, width), 0, wide.dtype)], one_group).state
    return ew.cast(views.with_shape(y, (tokens, picks, width)), x.dtype)


@converts("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.ndim != 2:
        raise ShapeError(f"EyeLike needs a matrix, but the shape is {list(x.shape)}")
    ones = ew.equal(ew.subtract(positions(x.shape, 1), positions(x.shape, 0)), k)
    return ew.cast(ones, x.dtype if dtype is None else dtype_for(dtype))


def _eliminate(column: Size, state: list[Tensor]) -> Step:
    """One step of Gaussian elimination with partial pivoting. The rows above `column` are no longer used."""
    matrices, product = state
    batch, rows, columns = (positions(matrices.shape, axis) for axis in range(3))
    candidates = ew.where(ew.less(rows, scalar(column)), -1, ew.absolute(views.narrow(matrices, 2, column, 1)))
    best = reductions.place_of_extreme("max", candidates, 1)
    chosen = apply(Lookup(), matrices, batch, best, columns)
    pivot = views.narrow(chosen, 2, column, 1)
    swapped = ew.where(ew.equal(rows, best), views.narrow(matrices, 1, column, 1), matrices)
    factors = ew.divide(views.narrow(swapped, 2, column, 1), ew.where(ew.equal(pivot, 0), 1, pivot))
    signed = ew.where(ew.equal(best, scalar(column)), pivot, ew.negative(pivot))
    return Step([ew.subtract(swapped, ew.multiply(factors, chosen)), ew.multiply(product, signed)])


@converts("Det")
def det(x: Tensor) -> Tensor:
    dtype = common_dtype("a determinant", x, kinds=ew.FLOATS)
    require(x.ndim >= 2 and sizes.equal(*x.shape[-2:]), "Det needs square matrices, but the shape is ", x.shape)
    count, order = sizes.product(x.shape[:-2]), x.shape[-1]
    state = [views.with_shape(ew.cast(x, float64), (count, order, order)), full((count, 1, 1), 1, float64)]
    _, product = loop(order, state, _eliminate).state if order != 0 else state
    return views.with_shape(ew.cast(product, dtype), x.shape[:-2])
