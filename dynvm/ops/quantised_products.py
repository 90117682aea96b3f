"""Matrix products and convolutions of quantised operands."""

from dynvm.ir.dtypes import DType, float32, int32
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor, constant
from dynvm.ops.conditions import broadcastable
from dynvm.ops.convolution import Geometry
from dynvm.ops.integer_conv import integer_conv
from dynvm.ops.integer_matmul import integer_matmul
from dynvm.ops.matmul import as_matrices, matmul
from dynvm.ops.operands import plus, stretchable, widened
from dynvm.ops.quantisation import Quantised, only_number, requantise

# A level is at most 255 from its zero point, so int32 holds any sum of this many products.
MOST_EXACT_TERMS = int32.highest // 255**2


def _centred(levels: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    wide = ew.cast(levels, dtype)
    return wide if zero is None else ew.subtract(wide, ew.cast(zero, dtype))


def _per_row(given: Tensor, what: str, a: Tensor) -> Tensor:
    """A scale or zero point for the whole of `a` or for each of its rows, made to broadcast against them."""
    column = views.unsqueeze(given, [1]) if given.ndim == 1 and given.size != 1 else given
    rows = a.shape[:-1] if a.ndim > 1 else (1,)
    return broadcastable(column, (*rows, 1), f"{what}, by row, ")


def _per_column(given: Tensor, what: str, b: Tensor) -> Tensor:
    """A scale or zero point for the whole of `b` or for each of its columns, checked to broadcast against them."""
    columns = b.shape[-1] if b.ndim > 1 else 1
    return broadcastable(given, (*b.shape[:-2], 1, columns), f"{what}, by column, ")


def _per_filter(given: Tensor, what: str, weights: Tensor, rank: int) -> Tensor:
    """One number, or one for each filter, along the first of `rank` axes."""
    return views.unsqueeze(stretchable(views.flat(given), what, *weights.shape[:1]), range(1, rank))


def integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    """`integer_matmul`, with a zero point for all of `a` or each of its rows, and for all of `b` or each column."""
    if a_zero is not None:
        a_zero = _per_row(a_zero, "a_zero_point", a)
    if b_zero is not None:
        b_zero = _per_column(b_zero, "b_zero_point", b)
    return integer_matmul(a, b, a_zero, b_zero)


def scaled_sums(sums: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """The floats that the sums of a product or a convolution stand for, given the scales of its operands."""
    a_wide, b_wide = widened(a_scale, b_scale)
    return ew.cast(ew.multiply(ew.cast(sums, a_wide.dtype), ew.multiply(a_wide, b_wide)), a_scale.dtype)


def dequantised_matmul(a: Quantised, b: Quantised) -> Tensor:
    """`a @ b` in floats, from exact sums. The scale and zero point of `a` may vary by row, and of `b` by column."""
    return scaled_sums(integer_matmul(a.levels, b.levels, a.zero, b.zero), a.scale, b.scale)


def quantised_layer(x: Quantised, weights: Quantised, bias: Tensor | None = None) -> Tensor:
    """`x @ weights + bias` in floats. `x` has one scale, and the weights one, or one for each column."""
    sums = integer_product(x.levels, weights.levels, only_number(x.zero, "the input's zero point"), weights.zero)
    w_scale = _per_column(weights.scale, "the scale of the weights", weights.levels)
    return plus(scaled_sums(sums, only_number(x.scale, "the input's scale"), w_scale), bias)


def quantised_gemm(
    a: Quantised, b: Quantised, c: Tensor | None, alpha: float, scale: Tensor | None, zero: Tensor | None
) -> Tensor:
    """`alpha * (a @ b + c)`, where the int32 `c` has the scale of the sums. Given a `scale`, it is quantised."""
    sums = integer_product(a.levels, b.levels, only_number(a.zero, "a_zero_point"), b.zero)
    if c is not None:
        sums = ew.add(sums, broadcastable(c, sums.shape))
    a_scale = ew.multiply(only_number(a.scale, "a_scale"), alpha)
    b_scale = _per_column(b.scale, "b_scale", b.levels)
    if scale is None:
        return scaled_sums(sums, a_scale, b_scale)
    factor = ew.divide(ew.multiply(a_scale, b_scale), only_number(scale, "y_scale"))
    return requantise(sums, factor, constant(0, a.levels.dtype) if zero is None else only_number(zero, "y_zero_point"))


def quantised_matmul(a: Quantised, b: Quantised, scale: Tensor, zero: Tensor) -> Tensor:
    """The levels of `a @ b` under `scale` and `zero`. Those and `a`'s may vary by row, and `b`'s by column."""
    left, right, added = as_matrices(a.levels, b.levels)
    a_scale = _per_row(a.scale, "a_scale", left)
    a_zero = _per_row(a.zero, "a_zero_point", left)
    b_scale = _per_column(b.scale, "b_scale", right)
    b_zero = _per_column(b.zero, "b_zero_point", right)
    if left.dtype.is_float or right.dtype.is_float:
        sums = matmul(_centred(left, a_zero, float32), _centred(right, b_zero, float32))
    else:
        sums = integer_matmul(left, right, a_zero, b_zero)
    factor = ew.divide(ew.multiply(a_scale, b_scale), _per_row(scale, "y_scale", sums))
    return views.squeeze(requantise(sums, factor, _per_row(zero, "y_zero_point", sums)), added)


def quantised_conv(
    x: Quantised, weights: Quantised, bias: Tensor | None, scale: Tensor, zero: Tensor, geometry: Geometry
) -> Tensor:
    """The levels of a convolution under `scale` and `zero`. The int32 `bias` has the scale of the sums."""
    sums = integer_conv(x.levels, weights.levels, x.zero, weights.zero, geometry, bias)
    w_scale = _per_filter(weights.scale, "the scale of the weights", weights.levels, sums.ndim - 1)
    factor = ew.divide(ew.multiply(views.reshape(x.scale, ()), w_scale), views.reshape(scale, ()))
    return requantise(sums, factor, views.reshape(zero, ()))
