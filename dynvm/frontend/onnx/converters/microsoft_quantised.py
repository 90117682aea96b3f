"""Converters for the operators that ONNX Runtime's quantiser writes.

Most mean a float operator between a dequantising and a quantising, with one scale for each tensor. Fusion makes those
one kernel from bytes to bytes. The variants of convolution, pooling, attention and LSTM are beside their float forms.
"""

from collections.abc import Sequence

from dynvm.errors import ModelError
from dynvm.frontend.onnx.registry import converts_extension, one_of
from dynvm.ir.dtypes import int16, int32, uint16, uint32
from dynvm.ops import activations, quantised_products, reductions, views
from dynvm.ops import elementwise as ew
from dynvm.ops.builder import Tensor
from dynvm.ops.matmul import matmul
from dynvm.ops.operands import as_rows, plus, ranked
from dynvm.ops.pooling import spatial_axes
from dynvm.ops.quantisation import per_tensor, quantise_dynamically, quantise_like, quantised, take_blocks

# Elementwise


@converts_extension("com.microsoft.QLinearAdd")
def add(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    return quantise_like(a, ew.add(per_tensor(a, a_scale, a_zero), per_tensor(b, b_scale, b_zero)), scale, zero)


@converts_extension("com.microsoft.QLinearMul")
def multiply(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    return quantise_like(a, ew.multiply(per_tensor(a, a_scale, a_zero), per_tensor(b, b_scale, b_zero)), scale, zero)


@converts_extension("com.microsoft.QLinearSigmoid")
def sigmoid(x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return quantise_like(x, ew.sigmoid(per_tensor(x, x_scale, x_zero)), scale, zero)


@converts_extension("com.microsoft.QLinearLeakyRelu")
def leaky_relu(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, *, alpha: float = 0.01
) -> Tensor:
    return quantise_like(x, activations.leaky_relu(per_tensor(x, x_scale, x_zero), alpha), scale, zero)


@converts_extension("com.microsoft.QLinearWhere")
def where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    chosen = ew.where(condition, per_tensor(a, a_scale, a_zero), per_tensor(b, b_scale, b_zero))
    return quantise_like(a, chosen, scale, zero)


# Along axes


@converts_extension("com.microsoft.QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if len(inputs) % 3:
        raise ModelError("each tensor to join must be followed by its scale and its zero point")
    parts = list(map(per_tensor, inputs[::3], inputs[1::3], inputs[2::3]))
    return quantise_like(inputs[0], views.concat(parts, axis), scale, zero)


@converts_extension("com.microsoft.QLinearSoftmax")
def softmax(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor, *, opset: int, axis: int = -1
) -> Tensor:
    """Here `opset` is an attribute, which names the version of Softmax. Before 13 the last axes counted as one."""
    floats = per_tensor(x, x_scale, x_zero)
    weights = reductions.softmax(floats, axis) if opset >= 13 else reductions.softmax(as_rows(floats, axis), -1)
    return quantise_like(x, views.with_shape(weights, x.shape), scale, zero)


@converts_extension("com.microsoft.QLinearReduceMean")
def reduce_mean(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Tensor:
    mean = reductions.mean(per_tensor(x, x_scale, x_zero), axes or range(x.ndim), bool(keepdims), zero_if_empty=True)
    return quantise_like(x, mean, scale, zero)


@converts_extension("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, scale: Tensor, zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    axes = [axis - 1 if channels_last else axis for axis in spatial_axes(x)]
    return reduce_mean(x, x_scale, x_zero, scale, zero, axes=axes, keepdims=1)


@converts_extension("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    one_of(bits, "bits", 2, 4, 8)
    return take_blocks(data, scales, zeros, indices, gather_axis, quantize_axis, block_size, bits)


# Products


@converts_extension("com.microsoft.QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """Without a `scale` the result stays in floats."""
    ranked(a, "A", 2)
    ranked(b, "B", 2)
    left = quantised(views.transpose(a, (1, 0)) if transA else a, a_scale, a_zero)
    right = quantised(views.transpose(b, (1, 0)) if transB else b, b_scale, b_zero)
    return quantised_products.quantised_gemm(left, right, c, alpha, scale, zero)


@converts_extension("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The scales broadcast against the result, as they did before ONNX Runtime fused their product into this."""
    sums = quantised_products.integer_product(a, b, a_zero, b_zero)
    return plus(quantised_products.scaled_sums(sums, a_scale, b_scale), bias)


@converts_extension("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    levels, scale, zero = quantise_dynamically(a)
    return matmul_integer_to_float(levels, b, scale, b_scale, zero, b_zero, bias)


@converts_extension("com.microsoft.MatMulInteger16")
def matmul_integer_16(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in (int16, uint16) or b.dtype not in (int16, uint16):
        raise ModelError(f"MatMulInteger16 takes integers of 16 bits, not {a.dtype} and {b.dtype}")
    dtype = uint32 if a.dtype is b.dtype is uint16 else int32
    return matmul(ew.cast(a, dtype), ew.cast(b, dtype))
