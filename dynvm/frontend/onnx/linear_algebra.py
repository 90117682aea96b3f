"""Converters for Einstein summation, determinants and identity matrices."""

from dynvm.errors import ShapeError
from dynvm.frontend.onnx.registry import converts, dtype_for
from dynvm.ir import sizes
from dynvm.ir.dtypes import float64
from dynvm.ir.sizes import Size
from dynvm.ops import elementwise as ew
from dynvm.ops import reductions, views
from dynvm.ops.builder import Tensor, apply, require, scalar
from dynvm.ops.creation import full, positions
from dynvm.ops.einsum import einsum
from dynvm.ops.indexing import Lookup
from dynvm.ops.looping import Step, loop
from dynvm.ops.primitive import common_dtype

converts("Einsum")(lambda *inputs, equation: einsum(equation, inputs))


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
