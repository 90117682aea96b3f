"""Converters for products of quantised matrices."""

from dynvm.frontend.onnx.registry import converts
from dynvm.ir.dtypes import float32
from dynvm.ops import elementwise as ew
from dynvm.ops import views
from dynvm.ops.builder import Tensor
from dynvm.ops.integer_matmul import integer_matmul

converts("MatMulInteger")(integer_matmul)


@converts("QLinearMatMul")
def qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    def by_row(x: Tensor) -> Tensor:
        return views.reshape(x, ()) if x.size == 1 else views.unsqueeze(x, [1] * (x.ndim == 1))

    factor = ew.divide(ew.multiply(by_row(a_scale), b_scale), by_row(scale))
    return requantise(integer_matmul(a, b, a_zero, b_zero), factor, by_row(zero))


def requantise(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    exact = ew.multiply(ew.cast(sums, float32), ew.cast(factor, float32))
    return ew.cast(ew.add(ew.MATH["round"](exact), ew.cast(zero, float32)), zero.dtype)
