"""Converters for linear quantisation, and for products of quantised matrices."""

from dynvm.errors import ModelError, UnsupportedError
from dynvm.frontend.onnx.registry import converts, converts_extension, dtype_for
from dynvm.ir.dtypes import DType, bool_, float8_e8m0fnu, float32, float64, int32, uint8
from dynvm.ops import elementwise as ew
from dynvm.ops import quantisation, quantised_products
from dynvm.ops.builder import Tensor
from dynvm.ops.primitive import common_dtype
from dynvm.ops.quantisation import Granularity, Quantised


def _check_quantised(dtype: DType) -> None:
    if dtype in (bool_, float8_e8m0fnu) or dtype.bits > (8 if dtype.is_float else 32):
        raise UnsupportedError(f"quantised numbers must be integers of up to 32 bits or floats of up to 8, not {dtype}")


def _float_type(code: int, scale: Tensor, what: str) -> DType:
    default = float32 if scale.dtype is float8_e8m0fnu else scale.dtype
    dtype = dtype_for(code) if code else default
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
    default = uint8 if zero is None else zero.dtype
    dtype = dtype_for(output_dtype) if output_dtype else default
    _check_quantised(dtype)
    if zero and zero.dtype is not dtype:
        raise ModelError(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    scale = ew.cast(scale, float64) if scale.dtype is int32 else scale  # the quotient is rounded, not truncated
    exact = _float_type(precision, scale, "the precision, or else the scale,")
    granularity = Granularity(axis, block_size)
    rounds_quotient = precision != 0  # As in ONNX Runtime, a narrow scale alone does not round it.
    return quantisation.quantise_linear(x, scale, zero, dtype, granularity, exact, rounds_quotient, bool(saturate))


@converts("DequantizeLinear")
def dequantize_linear(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    _check_quantised(common_dtype("DequantizeLinear", x, zero or x))
    dtype = _float_type(output_dtype, scale, "output_dtype, or else the scale,")
    return quantisation.dequantise_linear(x, scale, zero, dtype, Granularity(axis, block_size))


@converts_extension("com.microsoft.QuantizeLinear")
def quantize_linear_twin(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    """ONNX Runtime's quantiser writes these twins for integers of 4 or 16 bits, which older opsets lack."""
    return quantize_linear(x, scale, zero, axis=axis)


@converts_extension("com.microsoft.DequantizeLinear")
def dequantize_linear_twin(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return dequantize_linear(x, scale, zero, axis=axis)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, ...]:
    common_dtype("DynamicQuantizeLinear", x, kinds=ew.FLOATS)
    return quantisation.quantise_dynamically(x)


converts("MatMulInteger")(quantised_products.integer_product)


@converts("QLinearMatMul")
def qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    return quantised_products.quantised_matmul(
        Quantised(a, a_scale, a_zero), Quantised(b, b_scale, b_zero), scale, zero
    )
