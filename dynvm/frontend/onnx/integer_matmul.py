"""Converters for products of quantised matrices."""

from dynvm.frontend.onnx.registry import converts
from dynvm.ir.dtypes import float32
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor
from dynvm.ops.integer_matmul import as_matrices, integer_matmul
from dynvm.ops.matmul import matmul

converts("MatMulInteger")(integer_matmul)


@converts("QLinearMatMul")
def qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    def by_row(x: Tensor) -> Tensor:
        return views.reshape(x, ()) if x.size == 1 else views.unsqueeze(x, [1] * (x.ndim == 1))

    def centred(x: Tensor, own_zero: Tensor) -> Tensor:
        return ew.subtract(ew.cast(x, float32), ew.cast(own_zero, float32))

    a, b, added = as_matrices(a, b)
    if a.dtype.is_float or b.dtype.is_float:
        sums = matmul(centred(a, by_row(a_zero)), centred(b, b_zero))
    else:
        sums = integer_matmul(a, b, a_zero, b_zero)
    factor = ew.divide(ew.multiply(by_row(a_scale), b_scale), by_row(scale))
    return views.squeeze(requantise(sums, factor, by_row(zero)), added)


def requantise(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    exact = ew.multiply(ew.cast(sums, float32), ew.cast(factor, float32))
    steps = exact if zero.dtype.is_float else ew.MATH["round"](exact)
    return ew.cast(ew.add(steps, ew.cast(zero, float32)), zero.dtype, saturate=True)
