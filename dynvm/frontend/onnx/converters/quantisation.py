"""Converters for linear quantisation, and for products of quantised matrices."""

from dynvm.errors import ModelError, UnsupportedError
from dynvm.frontend.onnx.registry import converts, dtype_for
from dynvm.ir import sizes
from dynvm.ir.dtypes import DType, bool_, float8_e8m0fnu, float32, float64, int32, uint8
from dynvm.ops import elementwise as ew
from dynvm.ops import quantisation, views
from dynvm.ops.builder import Tensor, apply, constant, require
from dynvm.ops.conditions import (
    broadcastable,
    same_shape,
)
from dynvm.ops.integer_matmul import integer_matmul
from dynvm.ops.matmul import as_matrices, matmul
from dynvm.ops.primitive import axis_of, common_dtype
from dynvm.ops.resampling import Magnify
from dynvm.shape_funcs.common import with_axis


def _spread(what: str, given: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point for the whole of `x`, for each slice or for each block, made to broadcast against it."""
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}, but cannot be negative")
    if given.ndim <= 1 and given.size == 1:
        return views.with_shape(given, ())
    if not block_size and given.ndim == 1 and not -x.ndim <= axis < x.ndim:
        require(sizes.equal(given.size, 1), f"axis {axis} is out of range for rank {x.ndim}")
        return views.with_shape(given, ())
    axis = axis_of(axis, x.ndim)
    length, problem = x.shape[axis], (f"the {what} is ", given.shape, ", but an input of ", x.shape, " needs ")
    if not block_size:
        fits = sizes.maximum(sizes.equal(given.size, length), sizes.equal(given.size, 1)) * int(given.ndim == 1)
        require(fits, *problem, f"one number, or one for each entry of axis {axis}")
        return views.with_shape(given, (given.size, *[1] * (x.ndim - 1 - axis)))
    blocks = with_axis(x.shape, axis, sizes.ceildiv(length, block_size))
    require(same_shape(given.shape, blocks), *problem, blocks)
    return views.narrow(apply(Magnify(with_axis((1,) * x.ndim, axis, block_size)), given), axis, 0, length)


def _check_quantised(dtype: DType) -> None:
    if dtype in (bool_, float8_e8m0fnu) or dtype.bits > (8 if dtype.is_float else 32):
        raise UnsupportedError(f"quantised numbers must be integers of up to 32 bits or floats of up to 8, not {dtype}")


def _float_type(code: int, scale: Tensor, what: str) -> DType:
    dtype = dtype_for(code) if code else float32 if scale.dtype is float8_e8m0fnu else scale.dtype
    if not dtype.is_float or dtype.bits < 16:
        raise UnsupportedError(f"{what} must be a float type of 16 bits or more, not {dtype}")
    return dtype


@converts("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_for(output_dtype) if output_dtype else zero.dtype if zero else uint8
    _check_quantised(dtype)
    if zero and zero.dtype is not dtype:
        raise ModelError(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    scale = ew.cast(scale, float64) if scale.dtype is int32 else scale  # the quotient is rounded, not truncated
    exact = _float_type(precision, scale, "the precision, or else the scale,")
    scale = _spread("scale", ew.rounded_to(scale, exact), x, axis, block_size)
    zero = zero and _spread("zero point", zero, x, axis, block_size)
    steps = ew.divide(ew.rounded_to(x, exact), scale)
    if precision:  # as in ONNX Runtime, a narrow scale alone does not round the quotient
        steps = ew.rounded_to(steps, exact)
    if not dtype.is_float:
        return views.with_shape(quantisation.nearest(steps, zero or constant(0, dtype)), x.shape)
    shifted = ew.add(steps, ew.cast(zero, steps.dtype)) if zero else steps
    return views.with_shape(ew.cast(shifted, dtype, bool(saturate)), x.shape)


@converts("DequantizeLinear")
def dequantize_linear(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    _check_quantised(common_dtype("DequantizeLinear", x, zero or x))
    dtype = _float_type(output_dtype, scale, "output_dtype, or else the scale,")
    scale = _spread("scale", ew.cast(scale, dtype.wide), x, axis, block_size)
    zero = zero and _spread("zero point", zero, x, axis, block_size)
    return views.with_shape(ew.cast(quantisation.dequantise(x, scale, zero), dtype), x.shape)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, ...]:
    common_dtype("DynamicQuantizeLinear", x, kinds=ew.FLOATS)
    return quantisation.quantise_dynamically(x)


def _per_row(given: Tensor, what: str, a: Tensor) -> Tensor:
    """A scale or zero point for the whole of `a` or for each of its rows, made to broadcast against them."""
    column = views.unsqueeze(given, [1]) if given.ndim == 1 and given.size != 1 else given
    rows = a.shape[:-1] if a.ndim > 1 else (1,)
    return broadcastable(column, (*rows, 1), f"{what}, by row, ")


def _per_column(given: Tensor, what: str, b: Tensor) -> Tensor:
    """A scale or zero point for the whole of `b` or for each of its columns, checked to broadcast against them."""
    columns = b.shape[-1] if b.ndim > 1 else 1
    return broadcastable(given, (*b.shape[:-2], 1, columns), f"{what}, by column, ")


@converts("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    a_zero, b_zero = a_zero and _per_row(a_zero, "a_zero_point", a), b_zero and _per_column(b_zero, "b_zero_point", b)
    return integer_matmul(a, b, a_zero, b_zero)


@converts("QLinearMatMul")
def qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    def centred(x: Tensor, own_zero: Tensor) -> Tensor:
        return ew.subtract(ew.cast(x, float32), ew.cast(own_zero, float32))

    a, b, added = as_matrices(a, b)
    a_scale, a_zero = _per_row(a_scale, "a_scale", a), _per_row(a_zero, "a_zero_point", a)
    b_scale, b_zero = _per_column(b_scale, "b_scale", b), _per_column(b_zero, "b_zero_point", b)
    if a.dtype.is_float or b.dtype.is_float:
        sums = matmul(centred(a, a_zero), centred(b, b_zero))
    else:
        sums = integer_matmul(a, b, a_zero, b_zero)
    factor = ew.divide(ew.multiply(a_scale, b_scale), _per_row(scale, "y_scale", sums))
    return views.squeeze(requantise(sums, factor, _per_row(zero, "y_zero_point", sums)), added)


def requantise(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    exact = ew.multiply(ew.cast(sums, float32), ew.cast(factor, float32))
    steps = exact if zero.dtype.is_float else ew.MATH["round"](exact)
    return ew.cast(ew.add(steps, ew.cast(zero, float32)), zero.dtype, saturate=True)
